//! Fetches the model's files from the Hugging Face Hub into its usual cache.

use anyhow::{Context, Result, bail};
use reqwest::{Client, Response, StatusCode, header::RANGE};
use rustls_platform_verifier::BuilderVerifierExt;
use sha2::{Digest, Sha256};
use std::{
    env,
    fs::{self, File, TryLockError},
    io::{Read, Seek},
    path::{Path, PathBuf},
    time::Duration,
};
use tokio::io::AsyncWriteExt;

const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";
pub const REVISION: &str = "a10cc1512eabd3dde888204e902eca88bddb4951";

pub const WEIGHTS: HubFile = HubFile {
    name: "model.safetensors",
    size: 723_674_912,
    sha256: "e6bffe7435d7ddc10fd3b9a9efd429dafbacb1cb17015fb5562664e7532bf86e",
};
pub const TOKENIZER: HubFile = HubFile {
    name: "tokenizer.json",
    size: 2_104_556,
    sha256: "9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c",
};

pub struct HubFile {
    pub name: &'static str,
    pub size: u64,
    sha256: &'static str,
}

pub struct Hub {
    endpoint: String,
    folder: PathBuf,
}

impl Hub {
    /// Reads the variables that Hugging Face's own clients read.
    pub fn from_env() -> Result<Self> {
        let var = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let cache = var("HF_HUB_CACHE")
            .or_else(|| Some(var("HF_HOME")?.join("hub")))
            .or_else(|| Some(var("XDG_CACHE_HOME")?.join("huggingface/hub")))
            .or_else(|| Some(env::home_dir()?.join(".cache/huggingface/hub")))
            .context("there is no home folder to keep the model in; set HF_HOME")?;
        let endpoint = env::var("HF_ENDPOINT").ok().filter(|url| !url.is_empty());
        let model = format!("models--{}", REPOSITORY.replace('/', "--"));
        Ok(Self {
            endpoint: endpoint.unwrap_or("https://huggingface.co".into()),
            folder: cache.join(model).join("snapshots").join(REVISION),
        })
    }

    /// The path of `file`, downloaded first if need be. `progress` is told the bytes so far.
    pub async fn fetch(&self, file: &HubFile, progress: impl FnMut(u64)) -> Result<PathBuf> {
        let path = self.folder.join(file.name);
        if !is_complete(&path, file) {
            let endpoint = self.endpoint.trim_end_matches('/');
            let url = format!("{endpoint}/{REPOSITORY}/resolve/{REVISION}/{}", file.name);
            fs::create_dir_all(&self.folder)
                .with_context(|| format!("cannot create {}", self.folder.display()))?;
            download(&url, &path, file, progress)
                .await
                .with_context(|| format!("cannot download {} from {endpoint}", file.name))?;
        }
        Ok(path)
    }
}

fn is_complete(path: &Path, file: &HubFile) -> bool {
    path.metadata().is_ok_and(|found| found.len() == file.size)
}

/// Only checked bytes get the file's real name. Until then they wait in a `.part` file, which the
/// next attempt continues.
async fn download(
    url: &str,
    path: &Path,
    file: &HubFile,
    mut progress: impl FnMut(u64),
) -> Result<()> {
    let part_path = path.with_added_extension("part");
    let mut options = File::options();
    let mut part = options.read(true).write(true).create(true).truncate(false).open(&part_path)?;
    // Another process may be fetching the same file.
    while let Err(TryLockError::WouldBlock) = part.try_lock() {
        progress(part.metadata()?.len());
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    if is_complete(path, file) {
        return Ok(());
    }

    let mut have = part.seek(std::io::SeekFrom::End(0))?;
    if have < file.size {
        let request = client()?.get(url).header(RANGE, format!("bytes={have}-"));
        let response = request.send().await.and_then(Response::error_for_status);
        let mut response = response.map_err(reqwest::Error::without_url)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            part.set_len(0)?;
            part.rewind()?;
            have = 0;
        }
        let mut writer = tokio::fs::File::from_std(part);
        while have <= file.size
            && let Some(bytes) = response.chunk().await?
        {
            writer.write_all(&bytes).await?;
            have += bytes.len() as u64;
            progress(have);
        }
        writer.flush().await?;
        part = writer.into_std().await;
    }

    let (path, sha256) = (path.to_owned(), file.sha256);
    tokio::task::spawn_blocking(move || {
        if checksum(&mut part)? != sha256 {
            part.set_len(0)?;
            bail!("its checksum is wrong, so it was discarded");
        }
        part.sync_all()?;
        Ok(fs::rename(part_path, path)?)
    })
    .await?
}

fn checksum(file: &mut File) -> Result<String> {
    file.rewind()?;
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// A client that trusts the system's certificates and needs no OpenSSL.
fn client() -> Result<Client> {
    #[allow(deprecated, reason = "ring is the provider that builds quickly with only a C compiler")]
    let ring = rustls::crypto::ring::default_provider();
    let tls = rustls::ClientConfig::builder_with_provider(ring.into())
        .with_safe_default_protocol_versions()?
        .with_platform_verifier()?
        .with_no_client_auth();
    let patience = Duration::from_secs(300);
    Ok(Client::builder().tls_backend_preconfigured(tls).read_timeout(patience).build()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{
        io::{BufRead, BufReader, Write},
        net::TcpListener,
        thread::JoinHandle,
    };

    const ABC: HubFile = HubFile {
        name: "abc.txt",
        size: 3,
        sha256: "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
    };
    const WHOLE: &str = "200 OK\r\ncontent-length: 3\r\n\r\nabc";
    const CUT_SHORT: &str = "200 OK\r\ncontent-length: 3\r\n\r\na";

    /// A hub that gives these responses in turn, and then the ranges that it was asked for.
    fn hub(folder: &Path, responses: [&'static str; 2]) -> (Hub, JoinHandle<[String; 2]>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let server = std::thread::spawn(move || {
            responses.map(|response| {
                let (mut stream, _) = listener.accept().unwrap();
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head = lines.take_while(|line| !line.is_empty());
                let range = head.filter(|line| line.starts_with("range:")).collect();
                write!(stream, "HTTP/1.1 {response}").unwrap();
                range
            })
        });
        (Hub { endpoint, folder: folder.into() }, server)
    }

    #[tokio::test]
    async fn a_failed_download_never_poisons_the_cache() {
        let cases = [
            (CUT_SHORT, "206 Partial Content\r\ncontent-length: 2\r\n\r\nbc", "range: bytes=1-"),
            (CUT_SHORT, WHOLE, "range: bytes=1-"),
            ("200 OK\r\ncontent-length: 3\r\n\r\nxyz", WHOLE, "range: bytes=0-"),
            ("200 OK\r\ncontent-length: 13\r\n\r\nplease log in", WHOLE, "range: bytes=0-"),
            ("403 Forbidden\r\ncontent-length: 2\r\n\r\nno", WHOLE, "range: bytes=0-"),
        ];
        for (first, second, range) in cases {
            let folder = tempfile::tempdir().unwrap();
            let (hub, server) = hub(folder.path(), [first, second]);
            let error = hub.fetch(&ABC, drop).await.unwrap_err();
            assert!(error.to_string().contains("abc.txt"), "{error}");
            assert!(!folder.path().join(ABC.name).exists());

            let path = hub.fetch(&ABC, drop).await.unwrap();
            assert_eq!(fs::read_to_string(&path).unwrap(), "abc");
            assert_eq!(server.join().unwrap()[1], range);
            assert_eq!(hub.fetch(&ABC, drop).await.unwrap(), path, "the server is gone by now");
        }
    }
}
