//! The SmolLM2-360M network, a Llama, with its weights quantised to 8 bits as they load.

use candle_core::{
    D, DType, Device, Module, Result, Tensor,
    quantized::{GgmlDType, QMatMul, QTensor},
    safetensors::BufferedSafetensors,
};
use candle_nn::{RmsNorm, ops::softmax_last_dim, rotary_emb::rope};
use std::path::Path;

// From the model's `config.json`.
/// The most tokens that a prompt and its answer can have together.
pub const CONTEXT: usize = 8192;
const LAYERS: usize = 32;
const HEADS: usize = 15;
const KV_HEADS: usize = 5;
const HEAD_SIZE: usize = 64;
const ROPE_THETA: f32 = 100_000.0;
const NORM_EPSILON: f64 = 1e-5;

pub struct Network {
    /// Turns tokens into vectors and, the other way round, a vector into each token's score.
    embedding: Linear,
    layers: Vec<Layer>,
    norm: RmsNorm,
}

/// The keys and values of the tokens read so far, for each layer. A clone shares the tensors.
#[derive(Clone, Default)]
pub struct Memory {
    tokens: usize,
    layers: Vec<(Tensor, Tensor)>,
}

impl Network {
    pub fn load(weights: &Path) -> Result<Self> {
        let file = BufferedSafetensors::new(std::fs::read(weights)?)?;
        let tensor = |name: &str| {
            file.load(&format!("model.{name}.weight"), &Device::Cpu)?.to_dtype(DType::F32)
        };
        let layer = |index| {
            let part = |name| tensor(&format!("layers.{index}.{name}"));
            let linear = |names: &[&'static str]| {
                let parts = names.iter().map(|name| part(*name)).collect::<Result<Vec<_>>>()?;
                Linear::new(&Tensor::cat(&parts, 0)?)
            };
            Ok(Layer {
                attention_norm: RmsNorm::new(part("input_layernorm")?, NORM_EPSILON),
                qkv: linear(&["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"])?,
                out: linear(&["self_attn.o_proj"])?,
                mlp_norm: RmsNorm::new(part("post_attention_layernorm")?, NORM_EPSILON),
                gate_up: linear(&["mlp.gate_proj", "mlp.up_proj"])?,
                down: linear(&["mlp.down_proj"])?,
            })
        };
        Ok(Self {
            embedding: Linear::new(&tensor("embed_tokens")?)?,
            layers: (0..LAYERS).map(layer).collect::<Result<_>>()?,
            norm: RmsNorm::new(tensor("norm")?, NORM_EPSILON),
        })
    }

    /// Reads at least one more token into `memory`, and scores every token as the next one.
    pub fn read(&self, tokens: &[u32], memory: &mut Memory) -> Result<Vec<f32>> {
        let positions = Positions::new(memory.tokens, tokens.len())?;
        let x = self.embedding.weights.embedding(&Tensor::new(tokens, &Device::Cpu)?)?;
        let mut x = x.narrow(1, 0, HEADS * HEAD_SIZE)?.contiguous()?;
        let mut past = std::mem::take(&mut memory.layers).into_iter();
        for layer in &self.layers {
            let (attended, seen) = layer.attend(&x, &positions, past.next())?;
            memory.layers.push(seen);
            x = (x + attended)?;
            x = (layer.feed_forward(&x)? + x)?;
        }
        memory.tokens += tokens.len();
        x.narrow(0, tokens.len() - 1, 1)?
            .apply(&self.norm)?
            .apply(&self.embedding)?
            .get(0)?
            .to_vec1()
    }
}

struct Layer {
    attention_norm: RmsNorm,
    qkv: Linear,
    out: Linear,
    mlp_norm: RmsNorm,
    gate_up: Linear,
    down: Linear,
}

impl Layer {
    fn attend(
        &self,
        x: &Tensor,
        at: &Positions,
        past: Option<(Tensor, Tensor)>,
    ) -> Result<(Tensor, (Tensor, Tensor))> {
        let tokens = x.dim(0)?;
        let qkv = x.apply(&self.attention_norm)?.apply(&self.qkv)?;
        let qkv = qkv.reshape((1, tokens, (), HEAD_SIZE))?.transpose(1, 2)?;
        let heads = |first, count| qkv.narrow(1, first, count)?.contiguous();
        let queries = rope(&heads(0, HEADS)?, &at.cos, &at.sin)?;
        let mut keys = rope(&heads(HEADS, KV_HEADS)?, &at.cos, &at.sin)?;
        let mut values = heads(HEADS + KV_HEADS, KV_HEADS)?;
        if let Some(past) = past {
            keys = Tensor::cat(&[past.0, keys], 2)?;
            values = Tensor::cat(&[past.1, values], 2)?;
        }
        // Heads that share keys and values become rows of one matrix, which saves copying those.
        let queries = (queries.reshape((1, KV_HEADS, (), HEAD_SIZE))? / (HEAD_SIZE as f64).sqrt())?;
        let scores = queries.matmul(&keys.t()?)?.broadcast_add(&at.mask)?;
        let mixed = softmax_last_dim(&scores)?.matmul(&values)?;
        let mixed = mixed.reshape((HEADS, tokens, HEAD_SIZE))?.transpose(0, 1)?;
        Ok((mixed.reshape((tokens, ()))?.apply(&self.out)?, (keys, values)))
    }

    fn feed_forward(&self, x: &Tensor) -> Result<Tensor> {
        candle_nn::ops::swiglu(&x.apply(&self.mlp_norm)?.apply(&self.gate_up)?)?.apply(&self.down)
    }
}

/// Where new tokens stand: their rotations, and a mask that hides from each the ones after it.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

impl Positions {
    fn new(first: usize, count: usize) -> Result<Self> {
        let end = first + count;
        let angles = (first..end).flat_map(|at| {
            let turn = move |i| at as f32 / ROPE_THETA.powf(i as f32 / HEAD_SIZE as f32);
            (0..HEAD_SIZE).step_by(2).map(turn)
        });
        let angles = Tensor::from_iter(angles, &Device::Cpu)?.reshape((count, ()))?;
        let mask = (first..end)
            .flat_map(|at| (0..end).map(move |i| if i > at { f32::NEG_INFINITY } else { 0.0 }));
        let mask = Tensor::from_iter(mask, &Device::Cpu)?.reshape((count, end))?;
        Ok(Self {
            cos: angles.cos()?,
            sin: angles.sin()?,
            mask: mask.repeat((HEADS / KV_HEADS, 1))?,
        })
    }
}

/// A quantised matrix whose rows are padded with zeros to a multiple of 256, the only width that
/// candle's fastest kernels take.
struct Linear {
    weights: QMatMul,
    padding: usize,
}

impl Linear {
    fn new(weights: &Tensor) -> Result<Self> {
        let width = weights.dim(1)?;
        let padding = width.next_multiple_of(256) - width;
        let weights = QTensor::quantize(&weights.pad_with_zeros(1, 0, padding)?, GgmlDType::Q8_0)?;
        Ok(Self { weights: QMatMul::from_qtensor(weights)?, padding })
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.pad_with_zeros(D::Minus1, 0, self.padding)?.apply(&self.weights)
    }
}
