//! Which samples each rank takes in each step. Nothing here grows with the number of samples.

use std::ops::Range;

const ROUNDS: usize = 8;
/// A network over fewer bits than this has too few permutations to pick from evenly.
const LEAST_BITS: u32 = 6;

/// SplitMix64's finaliser.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// One epoch's order. It depends on the seed and the epoch, and never on the number of ranks.
#[derive(Clone, Copy, Debug)]
pub struct Order {
    len: u64,
    key: u64,
    /// `None` leaves the samples as they are.
    rounds: Option<[u64; ROUNDS]>,
}

impl Order {
    pub fn new(len: u64, shuffle: bool, seed: u64, epoch: u64) -> Self {
        let key = mix(mix(seed ^ 0x9e37_79b9_7f4a_7c15) ^ epoch);
        Self {
            len,
            key,
            rounds: shuffle.then(|| std::array::from_fn(|round| mix(key.wrapping_add(round as u64 + 1)))),
        }
    }

    /// The sample at a position, which is below the length.
    ///
    /// A Feistel network permutes the next power of two, and is applied again until it lands in range.
    pub fn sample(&self, position: u64) -> u64 {
        let Some(rounds) = &self.rounds else { return position };
        let bits = (u64::BITS - (self.len - 1).leading_zeros()).max(LEAST_BITS);
        let (low_bits, high_mask) = (bits / 2, (1 << (bits - bits / 2)) - 1);
        let low_mask = (1 << low_bits) - 1;
        let mut value = position;
        loop {
            let (mut high, mut low) = (value >> low_bits, value & low_mask);
            for [first, second] in rounds.as_chunks().0 {
                high = high.wrapping_add(mix(low ^ first)) & high_mask;
                low = low.wrapping_add(mix(high ^ second)) & low_mask;
            }
            value = high << low_bits | low;
            if value < self.len {
                return value;
            }
        }
    }

    /// For the random augmentation of the sample at a position. Generators take 32 bits.
    pub fn seed(&self, position: u64) -> u32 {
        mix(self.key ^ mix(position)) as u32
    }
}

/// How an epoch's positions fall into steps, and each step's to the ranks.
#[derive(Clone, Copy, Debug)]
pub struct Batches {
    /// The first position, which is above 0 where an epoch is resumed.
    pub start: u64,
    pub len: u64,
    /// The samples of a whole step, over all ranks.
    pub size: u64,
    pub ranks: u64,
    pub drop_last: bool,
}

impl Batches {
    pub fn steps(&self) -> u64 {
        let (whole, rest) = ((self.len - self.start) / self.size, (self.len - self.start) % self.size);
        // Fewer than one for each rank join the step before, if there is one.
        let has_own_step = !self.drop_last && rest > 0 && (rest >= self.ranks || whole == 0);
        whole + u64::from(has_own_step)
    }

    pub fn of_step(&self, step: u64) -> Range<u64> {
        let is_last = step + 1 == self.steps() && !self.drop_last;
        let first = self.start + step * self.size;
        first..if is_last { self.len } else { first + self.size }
    }

    pub fn of_rank(&self, step: u64, rank: u64) -> Range<u64> {
        let all = self.of_step(step);
        let (each, extra) = ((all.end - all.start) / self.ranks, (all.end - all.start) % self.ranks);
        let start = |rank: u64| all.start + rank * each + rank.min(extra);
        start(rank)..start(rank + 1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(2000) })]

        #[test]
        fn a_resumed_epoch_has_the_steps_that_were_left(len in 1..300u64, ranks in 1..9u64, more in 0..40u64, drop_last: bool, at: u64) {
            let whole = Batches { start: 0, len, size: ranks + more, ranks, drop_last };
            let done = at % whole.steps().max(1);
            let rest = Batches { start: whole.of_step(done).start, ..whole };
            let steps = |batches: Batches, from| (from..batches.steps()).map(|step| batches.of_step(step)).collect::<Vec<_>>();
            prop_assert_eq!(steps(rest, 0), steps(whole, done));
        }

        #[test]
        fn each_sample_is_seen_once_in_the_same_order_at_any_size(
            len in 0..300u64, ranks in 1..9u64, more in 0..40u64, drop_last: bool, seed: u64, epoch in 0..5u64,
        ) {
            let (order, batches) = (Order::new(len, true, seed, epoch), Batches { start: 0, len, size: ranks + more, ranks, drop_last });
            let mut positions = Vec::new();
            for step in 0..batches.steps() {
                let parts: Vec<_> = (0..ranks).map(|rank| batches.of_rank(step, rank)).collect();
                let sizes = parts.iter().map(|part| part.end - part.start);
                prop_assert!(sizes.clone().max() <= sizes.clone().min().map(|least| least + 1));
                prop_assert!(len < ranks || sizes.clone().all(|size| size > 0));
                prop_assert!(step + 1 == batches.steps() || sizes.sum::<u64>() == batches.size);
                positions.extend(parts.into_iter().flatten());
            }
            prop_assert_eq!(positions, Vec::from_iter(0..if drop_last { len - len % batches.size } else { len }));
            let mut samples: Vec<_> = (0..len).map(|position| order.sample(position)).collect();
            samples.sort_unstable();
            prop_assert_eq!(samples, Vec::from_iter(0..len));
        }
    }

    #[test]
    fn every_order_of_a_few_samples_is_as_likely() {
        let mut counts = std::collections::HashMap::new();
        for epoch in 0..24_000 {
            *counts
                .entry([0, 1, 2, 3].map(|position| Order::new(4, true, 0, epoch).sample(position)))
                .or_insert(0) += 1;
        }
        assert!(counts.len() == 24 && counts.values().all(|count| (850..1150).contains(count)), "{counts:?}");
    }

    #[test]
    fn neighbours_in_a_trillion_samples_land_far_apart() {
        let order = Order::new(1 << 40, true, 0, 0);
        let tenths: std::collections::HashSet<_> =
            (0..100).map(|position| (order.sample(position) * 10) >> 40).collect();
        assert_eq!(tenths.len(), 10);
    }
}
