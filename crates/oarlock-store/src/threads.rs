//! Work on scoped threads. They end with the call, since the process may fork afterwards.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::ScopedJoinHandle;

/// Maps `items` on up to `width` threads, and keeps their order.
pub(crate) fn side_by_side<T: Sync, R: Send>(
    width: usize,
    items: &[T],
    map: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    if width < 2 || items.len() < 2 {
        return items.iter().map(map).collect();
    }
    let next = AtomicUsize::new(0);
    let work = || {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indexes.map_while(|index| Some((index, map(items.get(index)?)))).collect::<Vec<_>>()
    };
    let mut results: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..width.min(items.len())).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(join).collect()
    });
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// The same, for work that may fail. All of it is done, and the error is the first in order.
pub(crate) fn try_side_by_side<T: Sync, R: Send>(
    width: usize,
    items: &[T],
    map: impl Fn(&T) -> io::Result<R> + Sync,
) -> io::Result<Vec<R>> {
    side_by_side(width, items, map).into_iter().collect()
}

/// Passes the thread's panic on.
pub(crate) fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
