//! The C library's allocator, until a command says that it will need much memory; then mimalloc.
//!
//! Its huge pages spare a large engine many page faults. But clearing the first of them would be a
//! quarter of a submission's time, and a keeper would copy them at every fork.

#![allow(unsafe_code, reason = "an allocator has no safe interface")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use mimalloc::MiMalloc;

/// Whoever is handed a block sees this as the thread that allocated it did.
static IS_LARGE: AtomicBool = AtomicBool::new(false);

/// What a program that calls [`crate::main`] should have as its global allocator.
#[derive(Debug)]
pub struct Allocator;

pub(crate) fn expect_much() {
    IS_LARGE.store(true, Relaxed);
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
            match IS_LARGE.load(Relaxed) {
                true => MiMalloc.alloc(layout),
                false => System.alloc(layout),
            }
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            match IS_LARGE.load(Relaxed) {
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
        // SAFETY: as above.
        unsafe {
            match is_from_mimalloc(block) {
                true => MiMalloc.realloc(block, layout, size),
                false => System.realloc(block, layout, size),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::alloc::{GlobalAlloc, Layout};

    use super::{Allocator, expect_much, is_from_mimalloc};

    #[test]
    fn a_block_stays_with_its_allocator_as_it_grows() {
        let (small, large) = (Layout::new::<u64>(), Layout::new::<[u64; 1 << 17]>());
        // SAFETY: each block is used with the layout that it then has.
        unsafe {
            let early = Allocator.alloc(small);
            expect_much();
            for (block, is_late) in [(early, false), (Allocator.alloc(small), true)] {
                block.write(7);
                let grown = Allocator.realloc(block, small, large.size());
                assert_eq!((grown.read(), is_from_mimalloc(grown)), (7, is_late));
                Allocator.dealloc(grown, large);
            }
        }
    }
}
