//! Reading and writing the table.

use std::{collections::BTreeMap, time::Duration};

use netlink_packet_core::NLM_F_CREATE;
use nix::libc::{
    NF_ACCEPT, NFT_MSG_DELCHAIN, NFT_MSG_DELRULE, NFT_MSG_DELSET, NFT_MSG_DELSETELEM,
    NFT_MSG_DELTABLE, NFT_MSG_GETCHAIN, NFT_MSG_GETRULE, NFT_MSG_GETSET, NFT_MSG_GETSETELEM,
    NFT_MSG_GETTABLE, NFT_MSG_NEWCHAIN, NFT_MSG_NEWRULE, NFT_MSG_NEWSETELEM,
};

use tokio::task::{JoinError, JoinSet};

use crate::{
    Chain, Change, Element, Error, Layout, Monitor, Rules, Set,
    monitor::Children,
    netlink::{Connection, attributes, find, text},
    program, script,
};

// From linux/netfilter/nf_tables.h.
const TABLE_FLAGS: u16 = 2;
const TABLE_DORMANT: u32 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_POLICY: u16 = 5;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const RULE_USERDATA: u16 = 7;
const SET_NAME: u16 = 2;
const LIST_ELEMENTS: u16 = 3;

/// An attribute's length has 16 bits, and an element takes up to 400 bytes.
const ELEMENTS_PER_MESSAGE: usize = 150;

/// One call of `nft`.
type Run = std::pin::Pin<Box<dyn Future<Output = Result<(), Error>> + Send>>;

/// One table of the `inet` family, in the network namespace that it was opened in.
pub struct Table {
    connection: Connection,
    /// How long `nft` may run; 30 seconds unless changed.
    pub timeout: Duration,
    /// The timeout of [`Table::ensure`], once the table has rules; 5 seconds unless changed. After
    /// it, `ensure` returns [`Error::Busy`] and `nft` runs on in the background.
    pub patience: Duration,
    /// A run of `nft` that `ensure` has stopped waiting for.
    running: JoinSet<Result<(), Error>>,
    children: Children,
    /// The netlink ports of [`Table::sibling`].
    siblings: Vec<u32>,
}

impl Table {
    /// Neither creates the table nor requires it.
    pub fn open(name: &str) -> Result<Self, Error> {
        Ok(Self {
            connection: Connection::open(name)?,
            timeout: Duration::from_secs(30),
            patience: Duration::from_secs(5),
            running: JoinSet::new(),
            children: Children::default(),
            siblings: Vec::new(),
        })
    }

    /// Opens the table again, for another thread. A monitor that is made afterwards takes that
    /// one's writes for this one's.
    pub fn sibling(&mut self) -> Result<Self, Error> {
        let sibling = Self::open(&self.connection.table)?;
        self.siblings.push(sibling.connection.port);
        Ok(sibling)
    }

    /// Watches for changes to the table that were not made through this value.
    pub fn monitor(&mut self) -> Result<Monitor, Error> {
        let Connection { table, port, .. } = &self.connection;
        let ports = [&[*port], &self.siblings[..]].concat();
        Ok(Monitor::open(table, &ports, self.children.clone())?)
    }

    /// Adds the sets that are missing and rewrites the chains that differ. Elements stay, and so
    /// does whatever the layout does not mention. Returns whether anything had to be written.
    ///
    /// After [`Error::Busy`], elements can be written as usual; call again later.
    pub async fn ensure(&mut self, layout: &Layout) -> Result<bool, Error> {
        // What is read while a run is under way says nothing of what it will leave.
        let earlier = self.running.try_join_next();
        if !self.running.is_empty() {
            return Err(Error::Busy);
        }
        let flags = self.flags()?;
        let dormant = flags.is_some_and(|flags| flags & TABLE_DORMANT != 0);
        let (set_names, comments) = (self.set_names()?, self.comments()?);
        let sets: Vec<_> = (layout.sets.iter())
            .filter(|set| !set_names.iter().any(|name| *name == set.name))
            .collect();
        let is_missing = |chain: &&Chain| !comments.contains_key(&chain.name);
        let mut chains: Vec<_> = layout.defaults.iter().filter(is_missing).collect();
        for chain in &layout.chains {
            if comments.get(&chain.name) != Some(&chain.fingerprints())
                || self.drops_by_default(chain)?
            {
                chains.push(chain);
            }
        }

        let (name, timeout) = (&self.connection.table, self.timeout);
        let source = script::source(name, &sets, &chains);
        let mut runs: Vec<Run> = Vec::new();
        if let Some(source) = source.clone() {
            let listing = format!("{source}list table inet {name}\n").into_bytes();
            let children = self.children.clone();
            runs.push(Box::pin(async move {
                program::load(
                    &["-f", "-"],
                    source.as_bytes(),
                    || listing,
                    timeout,
                    &children,
                )
                .await
            }));
        }
        let typed = chains
            .iter()
            .any(|chain| matches!(chain.rules, Rules::Typed(_)));
        let json = typed || (source.is_none() && (dormant || flags.is_none() || !sets.is_empty()));
        if json {
            let sets = if source.is_some() { &[][..] } else { &sets };
            let commands = script::json(name, sets, &chains);
            let json = serde_json::to_vec(&commands).map_err(std::io::Error::from)?;
            let name = name.clone();
            let children = self.children.clone();
            runs.push(Box::pin(async move {
                let listing = || script::json_with_listing(&name, &commands);
                program::load(&["-j", "-f", "-"], &json, listing, timeout, &children).await
            }));
        }
        if !runs.is_empty() {
            earlier.map_or(Ok(()), outcome)?;
            // Without rules there is nothing else for the caller to get on with.
            let wait = match comments.is_empty() {
                true => Duration::MAX,
                false => self.patience,
            };
            self.run(runs, wait).await?;
        }
        self.write_records(&chains)?;
        Ok(json || source.is_some() || !chains.is_empty())
    }

    async fn run(&mut self, runs: Vec<Run>, wait: Duration) -> Result<(), Error> {
        self.running.spawn(async move {
            for run in runs {
                run.await?;
            }
            Ok(())
        });
        let joined = tokio::time::timeout(wait, self.running.join_next()).await;
        joined.ok().flatten().map_or(Err(Error::Busy), outcome)
    }

    fn write_records(&mut self, chains: &[&Chain]) -> Result<(), Error> {
        let mut batch = self.connection.batch();
        for chain @ Chain { name, .. } in chains {
            let Rules::Record(record) = &chain.rules else {
                continue;
            };
            let description = || format!("write chain {name}");
            batch.push(NFT_MSG_NEWCHAIN, NLM_F_CREATE, description(), |writer| {
                writer.string(CHAIN_NAME, name)
            });
            batch.push(NFT_MSG_DELRULE, 0, description(), |writer| {
                writer.string(RULE_CHAIN, name)
            });
            batch.push(NFT_MSG_NEWRULE, NLM_F_CREATE, description(), |writer| {
                writer.string(RULE_CHAIN, name);
                writer.nest(RULE_EXPRESSIONS, |writer| record.encode(writer));
                let comment = chain.fingerprints().concat() + "\0";
                writer.attribute(
                    RULE_USERDATA,
                    &[&[0, comment.len() as u8], comment.as_bytes()].concat(),
                );
            });
        }
        batch.commit()
    }

    /// Deletes the chains and sets that the layout does not mention. Returns whether there were any.
    pub fn trim(&mut self, layout: &Layout) -> Result<bool, Error> {
        let mut chains: Vec<_> = self.comments()?.into_keys().collect();
        let kept = || layout.chains.iter().chain(&layout.defaults);
        chains.retain(|name| !kept().any(|chain| chain.name == *name));
        let mut sets = self.set_names()?;
        sets.retain(|name| !layout.sets.iter().any(|set| set.name == *name));
        // Rules refer to sets and chains, and sets to chains.
        let steps = [
            (NFT_MSG_DELRULE, RULE_CHAIN, "flush chain", &chains),
            (NFT_MSG_DELSET, SET_NAME, "delete set", &sets),
            (NFT_MSG_DELCHAIN, CHAIN_NAME, "delete chain", &chains),
        ];
        let mut batch = self.connection.batch();
        for (command, attribute, verb, names) in steps {
            for name in names {
                batch.push(command, 0, format!("{verb} {name}"), |writer| {
                    writer.string(attribute, name)
                });
            }
        }
        batch.commit()?;
        Ok(!chains.is_empty() || !sets.is_empty())
    }

    /// Applies all the changes, in order, or none. Runs of one set and verb share a message.
    pub fn commit(&mut self, changes: &[Change]) -> Result<(), Error> {
        let mut batch = self.connection.batch();
        let runs = changes.chunk_by(|left, right| {
            left.is_add() == right.is_add() && left.element().set == right.element().set
        });
        for run in runs.flat_map(|run| run.chunks(ELEMENTS_PER_MESSAGE)) {
            let Some(first) = run.first() else { continue };
            let set = &first.element().set;
            let (command, flags, verb) = match first {
                Change::Add(_) => (NFT_MSG_NEWSETELEM, NLM_F_CREATE, "add elements to"),
                Change::Delete(_) => (NFT_MSG_DELSETELEM, 0, "delete elements of"),
            };
            batch.push(command, flags, format!("{verb} set {set}"), |writer| {
                writer.string(SET_NAME, set);
                writer.nest(LIST_ELEMENTS, |writer| {
                    run.iter().for_each(|change| change.encode(writer))
                });
            });
        }
        batch.commit()
    }

    /// The elements of a set, converted and sorted; none if the set or the table is missing. They are
    /// converted as they are read, so that a large set can take little memory.
    pub fn elements<T: Ord>(
        &mut self,
        set: &Set,
        convert: impl Fn(Element) -> T,
    ) -> Result<Vec<T>, Error> {
        let decode = |message: &[u8], elements: &mut Vec<T>| {
            let list = attributes(find(message, LIST_ELEMENTS).unwrap_or_default());
            elements.extend(
                list.filter_map(|(_, element)| Element::decode(set, element))
                    .map(&convert),
            );
        };
        let named = |writer: &mut crate::netlink::Writer| writer.string(SET_NAME, &set.name);
        let description = format!("list set {}", set.name);
        let mut elements =
            absent_as_empty(
                self.connection
                    .dump(NFT_MSG_GETSETELEM, &description, named, decode),
            )?;
        // A hash table that is being resized shows some elements twice.
        elements.sort_unstable();
        elements.dedup();
        Ok(elements)
    }

    /// The names of the table's sets; none if the table is missing.
    pub fn set_names(&mut self) -> Result<Vec<String>, Error> {
        let decode = |set: &[u8], names: &mut Vec<String>| {
            names.extend(find(set, SET_NAME).map(|name| text(name).into()))
        };
        let mut names =
            absent_as_empty(
                self.connection
                    .dump(NFT_MSG_GETSET, "list sets", |_| {}, decode),
            )?;
        // Anonymous sets belong to their rules.
        names.retain(|name| !name.starts_with("__"));
        Ok(names)
    }

    /// The names of the chains that have rules; none if the table is missing or dormant.
    pub fn active_chains(&mut self) -> Result<Vec<String>, Error> {
        match self.flags()? {
            Some(flags) if flags & TABLE_DORMANT == 0 => Ok(self.comments()?.into_keys().collect()),
            _ => Ok(Vec::new()),
        }
    }

    /// Whether the table is there.
    pub fn exists(&mut self) -> Result<bool, Error> {
        Ok(self.flags()?.is_some())
    }

    /// Deletes the table with all that is in it, if it is there.
    pub fn delete(&mut self) -> Result<(), Error> {
        let mut batch = self.connection.batch();
        batch.push(NFT_MSG_DELTABLE, 0, "delete the table".into(), |_| {});
        absent_as_empty(batch.commit())
    }

    fn flags(&mut self) -> Result<Option<u32>, Error> {
        let table = self
            .connection
            .get(NFT_MSG_GETTABLE, "read the table", |_| {});
        absent_as_empty(table.map(|table| Some(number(&table, TABLE_FLAGS).unwrap_or(0))))
    }

    fn drops_by_default(&mut self, chain: &Chain) -> Result<bool, Error> {
        if chain.hook.is_none() {
            return Ok(false);
        }
        let found = self
            .connection
            .get(NFT_MSG_GETCHAIN, "read a chain", |writer| {
                writer.string(CHAIN_NAME, &chain.name)
            });
        Ok(number(&absent_as_empty(found)?, CHAIN_POLICY) != Some(NF_ACCEPT as u32))
    }

    /// The comment of every rule, by chain. Chains are found this way because the kernel can list
    /// one table's rules, but only all tables' chains.
    fn comments(&mut self) -> Result<BTreeMap<String, Vec<String>>, Error> {
        let decode = |rule: &[u8], rules: &mut Vec<(String, String)>| {
            // nft stores a comment as a type byte, a length byte and the text.
            let comment = find(rule, RULE_USERDATA)
                .and_then(|data| data.get(2..))
                .map_or("", text);
            rules.extend(find(rule, RULE_CHAIN).map(|chain| (text(chain).into(), comment.into())));
        };
        let mut chains: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (chain, comment) in
            absent_as_empty(
                self.connection
                    .dump(NFT_MSG_GETRULE, "list rules", |_| {}, decode),
            )?
        {
            chains.entry(chain).or_default().push(comment);
        }
        Ok(chains)
    }
}

fn outcome(joined: Result<Result<(), Error>, JoinError>) -> Result<(), Error> {
    joined.map_err(std::io::Error::from)?
}

fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_be_bytes(*find(attributes, kind)?.first_chunk()?))
}

fn absent_as_empty<T: Default>(result: Result<T, Error>) -> Result<T, Error> {
    match result {
        Err(error) if error.is_not_found() => Ok(T::default()),
        result => result,
    }
}
