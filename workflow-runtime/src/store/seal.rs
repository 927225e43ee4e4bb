//! A checksum on the JSON that is stored outside the record. SQLite keeps none, and one flipped
//! digit would otherwise be another cap, answer or input.

const MARK: &str = "\n#";

/// Adds the checksum. `place` says where the text belongs, so that it is no good anywhere else.
pub(crate) fn seal(mut json: String, place: &str) -> String {
    let sum = sum(&json, place);
    json.extend([MARK, &sum]);
    json
}

/// The JSON, unless it is damaged.
pub(crate) fn unseal<'t>(text: &'t str, place: &str) -> Option<&'t str> {
    let (json, found) = text.rsplit_once(MARK)?;
    (found == sum(json, place)).then_some(json)
}

fn sum(json: &str, place: &str) -> String {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(place.as_bytes());
    hasher.update(json.as_bytes());
    format!("{:08x}", hasher.finalize())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_only_the_sealed_text_is_given_back() {
        let sealed = seal(r#"{"cap":5}"#.into(), "here");
        workflow_fuzz::text(2000, &[&sealed], |text| {
            assert_eq!(unseal(text, "here").is_some(), text == sealed);
            let again = seal(text.into(), "here");
            assert_eq!((unseal(&again, "here"), unseal(&again, "there")), (Some(text), None));
        });
    }
}
