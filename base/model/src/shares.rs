//! How much of a limited resource each of its users holds, so that one of them cannot take all of it.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use crate::fair_share::admits;

pub struct Shares<K> {
    held: BTreeMap<K, usize>,
    total: usize,
}

impl<K> Default for Shares<K> {
    fn default() -> Shares<K> {
        Shares { held: BTreeMap::new(), total: 0 }
    }
}

impl<K: Ord> Shares<K> {
    pub fn total(&self) -> usize {
        self.total
    }

    pub fn held_by<Q: Ord + ?Sized>(&self, user: &Q) -> usize
    where
        K: Borrow<Q>,
    {
        self.held.get(user).copied().unwrap_or(0)
    }

    /// Whether `user` may take `amount` more, if all users together may hold `limit`. A lone user gets seven eighths.
    pub fn has_room<Q: Ord + ?Sized>(&self, user: &Q, amount: usize, limit: usize) -> bool
    where
        K: Borrow<Q>,
    {
        admits(limit as u64, self.total as u64, self.held_by(user) as u64, amount as u64)
    }

    /// The user that holds the most, and how much.
    pub fn largest(&self) -> Option<(&K, usize)> {
        self.held.iter().map(|(user, held)| (user, *held)).max_by_key(|(_, held)| *held)
    }

    pub fn add(&mut self, user: K, amount: usize) {
        if amount > 0 {
            *self.held.entry(user).or_default() += amount;
            self.total += amount;
        }
    }

    pub fn remove(&mut self, user: &K, amount: usize) {
        if amount > 0 {
            let held = self.held.get_mut(user).expect("a user gives back only what it took");
            *held = held.checked_sub(amount).expect("a user gives back no more than it took");
            self.total -= amount;
            if *held == 0 {
                self.held.remove(user);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_all(shares: &mut Shares<&'static str>, user: &'static str, limit: usize) -> usize {
        while shares.has_room(&user, 1, limit) {
            shares.add(user, 1);
        }
        shares.held_by(&user)
    }

    #[test]
    fn each_greedy_user_leaves_some_for_the_next() {
        let mut shares = Shares::default();
        assert_eq!(["a", "b", "c"].map(|user| take_all(&mut shares, user, 640)), [560, 40, 20]);
        assert_eq!((shares.total(), shares.largest()), (620, Some((&"a", 560))));
        shares.remove(&"a", 560);
        assert_eq!((shares.total(), shares.largest()), (60, Some((&"b", 40))));
    }

    #[test]
    fn small_users_can_fill_the_limit_and_cannot_pass_it() {
        let mut shares = Shares::default();
        assert_eq!(["a", "b"].map(|user| take_all(&mut shares, user, 3)), [3, 0]);
        assert!(!shares.has_room(&"c", 2, 4) && shares.has_room(&"c", 1, 4));
    }
}
