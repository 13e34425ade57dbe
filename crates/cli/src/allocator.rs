//! The C library's allocator while a process is small, and mimalloc once it is not.
//!
//! Clearing mimalloc's first huge pages would be a quarter of a submission's time, and most of an
//! idle node's memory. But they halve the pause for a copy of a large engine.

#![allow(unsafe_code, reason = "an allocator has no safe interface")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use mimalloc::MiMalloc;

/// A process is large from its first block of so many bytes.
const LARGE_BLOCK: usize = 128 << 10;

/// Whoever is handed a block sees this as the thread that allocated it did.
static IS_LARGE: AtomicBool = AtomicBool::new(false);

pub(crate) struct Allocator;

fn note_block(size: usize) {
    if size >= LARGE_BLOCK {
        IS_LARGE.store(true, Relaxed);
    }
}

fn is_for_mimalloc(size: usize) -> bool {
    note_block(size);
    IS_LARGE.load(Relaxed)
}

fn is_from_mimalloc(block: *mut u8) -> bool {
    // SAFETY: it takes any address, and reads nothing there.
    IS_LARGE.load(Relaxed) && unsafe { mimalloc::sys::mi_any_heap_contains(block.cast()) }
}

// SAFETY: each block goes back to the allocator that it came from, with its caller's guarantees.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            match is_for_mimalloc(layout.size()) {
                true => MiMalloc.alloc(layout),
                false => System.alloc(layout),
            }
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            match is_for_mimalloc(layout.size()) {
                true => MiMalloc.alloc_zeroed(layout),
                false => System.alloc_zeroed(layout),
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe {
            match is_from_mimalloc(block) {
                true => MiMalloc.dealloc(block, layout),
                false => System.dealloc(block, layout),
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // Or a process whose tables only ever grew would never be large.
        note_block(size);
        // SAFETY: as above.
        unsafe {
            match is_from_mimalloc(block) {
                true => MiMalloc.realloc(block, layout, size),
                false => System.realloc(block, layout, size),
            }
        }
    }
}
