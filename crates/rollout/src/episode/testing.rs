//! A tokenizer for tests, and a count of what the current thread allocates.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;

use ferl_data::Tokenizer;
use serde_json::{Map, Value, json};

/// The id of `<|end|>`. Those below it are bytes.
pub const END: u32 = 256;

pub fn byte_tokenizer(template: &str) -> Tokenizer {
    byte_tokenizer_with(template, &[])
}

/// With more special tokens.
pub fn byte_tokenizer_with(template: &str, special: &[&str]) -> Tokenizer {
    let pieces = (0..END).map(|byte| format!("<0x{byte:02X}>")).chain(["<|end|>".to_owned()]);
    let vocabulary: Map<_, _> = pieces.zip((0..).map(Value::from)).collect();
    let file = json!({
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    });
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
    let mut config = json!({"eos_token": "<|end|>"});
    for (id, token) in (END + 1..).zip(special) {
        config["added_tokens_decoder"][id.to_string()] = json!({"content": token, "special": true});
    }
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    Tokenizer::load(folder.path(), Some(template), &Map::new()).unwrap()
}

#[derive(Debug, Clone, Copy)]
pub struct Usage {
    pub allocations: usize,
    /// Allocated and not yet freed.
    pub bytes: isize,
}

thread_local! {
    static USAGE: Cell<Usage> = const { Cell::new(Usage { allocations: 0, bytes: 0 }) };
}

/// What `work` allocates, and how much of that its result holds.
pub fn measure<T>(work: impl FnOnce() -> T) -> Usage {
    USAGE.set(Usage { allocations: 0, bytes: 0 });
    let _result = work();
    USAGE.get()
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: Each call goes to the system's allocator unchanged, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Usage { allocations, bytes } = USAGE.get();
        USAGE.set(Usage { allocations: allocations + 1, bytes: bytes + layout.size() as isize });
        // SAFETY: The caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let usage = USAGE.get();
        USAGE.set(Usage { bytes: usage.bytes - layout.size() as isize, ..usage });
        // SAFETY: `pointer` came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}
