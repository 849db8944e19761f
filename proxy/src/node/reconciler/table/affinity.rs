//! Session affinity on the nftables path: packets fill a map from frontend and client to backend, and
//! we delete the elements whose backend has left the frontend.

use portway_nft::{Change, Error};

use crate::{
    desired::datapath::{
        AddrPort,
        ruleset::{SetId, decode_frontend, decode_target},
    },
    model::{Family, Socket},
    node::kernel::Kernel,
    support::collections::HashSet,
};

/// Makes clients that were bound to these backends choose again.
pub(super) fn forget(
    kernel: &mut impl Kernel,
    gone: &HashSet<(Socket, AddrPort)>,
) -> Result<(), Error> {
    for family in Family::ALL {
        if gone.iter().all(|(frontend, _)| frontend.family() != family) {
            continue;
        }
        let mut elements = kernel.elements(&SetId::Affinity.define(family), |element| element)?;
        elements.retain(|element| {
            let binding = decode_frontend(&element.key).zip(decode_target(&element.value));
            binding.is_some_and(|binding| gone.contains(&binding))
        });
        // If one expires meanwhile the transaction fails, and the caller tries again.
        kernel.commit(&elements.into_iter().map(Change::Delete).collect::<Vec<_>>())?;
    }
    Ok(())
}
