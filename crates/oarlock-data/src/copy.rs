//! Many copies at once, divided evenly among threads.

/// A thread is worth starting for this many bytes.
const PER_THREAD: usize = 4 << 20;

/// Each move is a source address, a target address and a length. The threads end with the call.
///
/// # Safety
/// All of that memory must be valid, and no target may overlap anything else.
pub unsafe fn copy_all(moves: &[(usize, usize, usize)], threads: usize) {
    let total: usize = moves.iter().map(|(.., len)| len).sum();
    let threads = threads.min(total / PER_THREAD).max(1);
    let copy = |thread: usize| {
        let (from, to) = (
            total / threads * thread,
            if thread + 1 == threads { total } else { total / threads * (thread + 1) },
        );
        let mut start = 0;
        for (source, target, len) in moves {
            let (first, end) = (from.saturating_sub(start).min(*len), to.saturating_sub(start).min(*len));
            if first < end {
                // SAFETY: the caller vouches for the memory, and each thread has its own part of it.
                unsafe {
                    std::ptr::copy_nonoverlapping(
                        (source + first) as *const u8,
                        (target + first) as *mut u8,
                        end - first,
                    )
                };
            }
            start += len;
        }
    };
    std::thread::scope(|scope| {
        (1..threads).for_each(|thread| drop(scope.spawn(move || copy(thread))));
        copy(0);
    });
}

/// Asks for huge pages for memory that is about to be filled, since a fault for each small one costs more than the copy.
pub fn expect_writes(mut targets: Vec<(usize, usize)>) {
    const HUGE: usize = 2 << 20;
    const PAGE: usize = 4096;
    targets.sort_unstable();
    for run in targets.chunk_by(|(start, len), (next, _)| *next <= start + len + 2 * PAGE) {
        let (start, end) = (
            run[0].0.next_multiple_of(HUGE),
            run.iter().map(|(at, len)| at + len).max().unwrap_or(0) / HUGE * HUGE,
        );
        if start < end {
            // SAFETY: this advice changes no content, and is refused where nothing is mapped.
            unsafe { libc::madvise(start as *mut _, end - start, libc::MADV_HUGEPAGE) };
        }
    }
}
