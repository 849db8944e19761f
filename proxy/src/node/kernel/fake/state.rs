//! What the fake kernel holds, and what it takes for a valid change of that.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use portway_ipvs::{RealServer, VirtualServer};
use portway_nft::{Chain, Change, Element, Rules, Value};

use crate::{desired::datapath::Route, model::Socket};

type Sets = BTreeMap<String, BTreeSet<Element>>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KernelState {
    pub chains: BTreeMap<String, Chain>,
    pub sets: Sets,
    pub servers: BTreeMap<Socket, (VirtualServer, BTreeMap<SocketAddr, RealServer>)>,
    pub routes: BTreeSet<Route>,
    /// Routes whose source address has gone.
    pub invalid: BTreeSet<Route>,
    /// Open connections, by frontend and real server. They end when that server is deleted.
    pub connections: BTreeSet<(Socket, SocketAddr)>,
    pub link: bool,
    pub mark: Option<u32>,
}

/// The chains that a chain jumps to, and the `@sets` that it names.
pub(super) fn references(chain: &Chain) -> Vec<String> {
    let text = match &chain.rules {
        Rules::Source(rules) => rules.join(" "),
        Rules::Typed(rules) => serde_json::to_string(rules).unwrap(),
        Rules::Record(record) => format!("@{}", record.map),
    };
    let word = |rest: &str| -> String {
        let letters = rest.chars();
        letters
            .take_while(|c| c.is_ascii_alphanumeric() || *c == '_')
            .collect()
    };
    let sets = text
        .split('@')
        .skip(1)
        .map(|rest| format!("@{}", word(rest)));
    sets.chain(text.split(r#""target":""#).skip(1).map(word))
        .collect()
}

pub(super) fn jump(element: &Element) -> Option<&String> {
    match &element.value[..] {
        [Value::Jump(chain)] => Some(chain),
        _ => None,
    }
}

pub(super) fn change(sets: &mut Sets, state: &KernelState, change: &Change) -> Result<(), String> {
    let element = change.element();
    let refuse = |why| format!("{change:?}: {why}");
    let set = sets
        .get_mut(&*element.set)
        .ok_or_else(|| refuse("no such set"))?;
    if !change.is_add() {
        let found = set
            .iter()
            .find(|held| (&held.key, &held.end) == (&element.key, &element.end));
        let found = found.ok_or_else(|| refuse("no such element"))?.clone();
        set.remove(&found);
        return Ok(());
    }
    let last = |element: &Element| {
        if element.end.is_empty() {
            element.key.clone()
        } else {
            element.end.clone()
        }
    };
    if set
        .iter()
        .any(|held| held != element && held.key <= last(element) && element.key <= last(held))
    {
        return Err(refuse("the key is taken"));
    }
    if jump(element).is_some_and(|chain| !state.chains.contains_key(chain)) {
        return Err(refuse("no such chain"));
    }
    set.insert(element.clone());
    Ok(())
}
