//! Shares a limited pool, such as the buffer, so that no single holder can use it up.
//!
//! Any holder may use the first seven eighths. The last eighth is a reserve with a dynamic threshold, as in a network
//! switch's shared buffer: a holder gets more only while it holds no more than would be left.

/// The part of a pool that is open to every holder.
pub fn unreserved(limit: u64) -> u64 {
    limit - limit / 8
}

/// Whether a holder that has `own` may take `wanted` more, when all holders together have `used`.
pub fn admits(limit: u64, used: u64, own: u64, wanted: u64) -> bool {
    let Some(left) = limit.checked_sub(used.saturating_add(wanted)) else { return false };
    // The request that reaches the reserve may take up to half of it, so that all seven eighths can be used.
    let starts_below_reserve = used < unreserved(limit) && left >= limit / 16;
    starts_below_reserve || own <= left
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: u64 = 8000;

    /// The holders take turns until none gets more.
    fn fill(held: &mut [u64], already_used: u64) {
        loop {
            let before: u64 = held.iter().sum();
            for index in 0..held.len() {
                let used = already_used + held.iter().sum::<u64>();
                if admits(LIMIT, used, held[index], 10) {
                    held[index] += 10;
                }
            }
            if held.iter().sum::<u64>() == before {
                return;
            }
        }
    }

    #[test]
    fn a_lone_holder_gets_seven_eighths_and_each_later_one_half_of_the_rest() {
        let mut used = 0;
        for expected in [7000, 500, 250] {
            let mut held = [0];
            fill(&mut held, used);
            assert_eq!(held, [expected]);
            used += expected;
        }
    }

    #[test]
    fn many_equal_holders_use_nearly_everything_and_never_more() {
        let mut held = [0; 100];
        fill(&mut held, 0);
        assert!((LIMIT * 98 / 100..=LIMIT).contains(&held.iter().sum()));
    }

    #[test]
    fn a_large_request_from_a_large_holder_cannot_take_the_reserve() {
        assert!(!admits(LIMIT, 6900, 6900, 1000));
        assert!(admits(LIMIT, 0, 0, LIMIT));
    }
}
