//! Session affinity on the nftables path: packets fill a map from front and client to backend, and
//! we delete the elements whose backend has left the front.

use std::{collections::HashSet, net::IpAddr};

use portway_nft::{Change, Error, Value};

use super::sets::{SetId, decode_target, front_values};
use crate::{
    kernel::Kernel,
    model::{Family, Socket},
    reconciler::desired::Target,
};

/// Two hashes, so that fronts are told apart by 64 bits.
const SEEDS: [u32; 2] = [1, 2];
const MODULUS: u32 = u32::MAX;

/// The map's key, given the expression for the front. nft 1.0.6 aborts on a rule that fills a map
/// whose key is over 16 bytes, so IPv6 keys are hashed.
pub(super) fn key(family: Family, front: &str) -> String {
    let hash = |of: &str, seed: u32| format!("jhash {of} mod {MODULUS} seed {seed}");
    match family {
        Family::V4 => format!("{front} . ip saddr"),
        Family::V6 => [
            hash(front, SEEDS[0]),
            hash(front, SEEDS[1]),
            hash("ip6 saddr", SEEDS[0]),
        ]
        .join(" . "),
    }
}

/// The part of a key that stands for the front.
fn prefix(front: Socket) -> Vec<Value> {
    let IpAddr::V6(address) = front.address else {
        return front_values(front).into();
    };
    let [high, low] = front.port.to_be_bytes();
    let bytes = [
        &address.octets()[..],
        &[front.protocol.number(), 0, 0, 0, high, low, 0, 0],
    ]
    .concat();
    let words: Vec<_> = bytes
        .as_chunks()
        .0
        .iter()
        .map(|it| u32::from_le_bytes(*it))
        .collect();
    let scale = |hash: u32| ((u64::from(hash) * u64::from(MODULUS)) >> 32) as u32;
    SEEDS
        .map(|seed| Value::Number(scale(jhash(&words, seed))))
        .into()
}

/// Bob Jenkins' lookup3, which is the kernel's `jhash`, for whole words.
fn jhash(words: &[u32], seed: u32) -> u32 {
    let mut state = [0xdead_beef_u32
        .wrapping_add(4 * words.len() as u32)
        .wrapping_add(seed); 3];
    for (index, chunk) in words.chunks(3).enumerate() {
        if index > 0 {
            for (step, rotation) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
                let [x, y, z] = [step % 3, (step + 1) % 3, (step + 2) % 3];
                state[x] = state[x].wrapping_sub(state[z]) ^ state[z].rotate_left(rotation);
                state[z] = state[z].wrapping_add(state[y]);
            }
        }
        for (sum, word) in state.iter_mut().zip(chunk) {
            *sum = sum.wrapping_add(*word);
        }
    }
    for (step, rotation) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let [x, y] = [(step + 2) % 3, (step + 1) % 3];
        state[x] = (state[x] ^ state[y]).wrapping_sub(state[y].rotate_left(rotation));
    }
    state[2]
}

/// Makes clients that were bound to these backends choose again.
pub(super) fn forget(
    kernel: &mut impl Kernel,
    gone: &HashSet<(Socket, Target)>,
) -> Result<(), Error> {
    for (family, protocol) in super::routines::kinds_of_front() {
        let gone: HashSet<_> = (gone
            .iter()
            .filter(|(front, _)| (front.family(), front.protocol) == (family, protocol)))
        .map(|(front, backend)| (prefix(*front), Some(*backend)))
        .collect();
        if gone.is_empty() {
            continue;
        }
        let mut elements = kernel.elements(&SetId::Affinity(protocol).define(family))?;
        elements.retain(|element| {
            let front = element.key.split_last().map_or(&[][..], |(_, front)| front);
            gone.contains(&(front.to_vec(), decode_target(&element.value)))
        });
        // If one expires meanwhile the transaction fails, and the caller tries again.
        kernel.commit(&elements.into_iter().map(Change::Delete).collect::<Vec<_>>())?;
    }
    Ok(())
}
