//! A crate's source files as tokens, without their tests, which may import anything.

use std::{collections::BTreeSet, fs, path::Path};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

pub struct Source {
    /// From the crate's `src`.
    pub file: String,
    pub module: Vec<String>,
    tokens: Vec<TokenTree>,
}

impl Source {
    pub fn read_crate(folder: &str) -> Vec<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("..")
            .join(folder)
            .join("src");
        let (mut sources, mut queue) = (Vec::new(), vec![root.clone()]);
        while let Some(path) = queue.pop() {
            let file = path.strip_prefix(&root).unwrap().to_str().unwrap();
            if path.file_stem().is_some_and(|name| name == "tests") {
                continue;
            } else if path.is_dir() {
                queue.extend(
                    fs::read_dir(&path)
                        .unwrap()
                        .map(|entry| entry.unwrap().path()),
                );
            } else if file.ends_with(".rs") {
                sources.push(Self::new(file, &fs::read_to_string(&path).unwrap()));
            }
        }
        assert!(!sources.is_empty(), "{folder} has no sources");
        sources
    }

    pub fn new(file: &str, text: &str) -> Self {
        let parts = file.trim_end_matches(".rs").split('/');
        let module = parts.filter(|part| !["mod", "lib", "main"].contains(part));
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        Self {
            file: file.into(),
            module: module.map(Into::into).collect(),
            tokens: code.parse::<TokenStream>().unwrap().into_iter().collect(),
        }
    }

    /// The token lists of the file and of every bracket in it, each with the module that it is in.
    fn lists(&self) -> Vec<(Vec<String>, Vec<TokenTree>)> {
        let (mut lists, mut queue) = (Vec::new(), vec![(self.module.clone(), self.tokens.clone())]);
        while let Some((module, list)) = queue.pop() {
            for (index, token) in list.iter().enumerate() {
                if let TokenTree::Group(group) = token {
                    let mut inner = module.clone();
                    if let [.., TokenTree::Ident(keyword), name] = &list[..index]
                        && keyword == "mod"
                    {
                        inner.push(name.to_string());
                    }
                    queue.push((inner, group.stream().into_iter().collect()));
                }
            }
            lists.push((module, list));
        }
        lists
    }

    pub fn words(&self) -> impl Iterator<Item = String> {
        self.lists()
            .into_iter()
            .flat_map(|(_, list)| list)
            .filter_map(|token| word(&token))
    }

    /// The structs, enums and traits that it declares, and its aliases outside any block.
    pub fn types(&self) -> BTreeSet<String> {
        let declared = self.tokens.windows(2).filter_map(|pair| {
            let keyword = word(&pair[0])?;
            ["struct", "enum", "trait", "type"]
                .contains(&keyword.as_str())
                .then(|| word(&pair[1]))?
        });
        declared.collect()
    }

    /// Every path that begins with `crate` or `super`, in a `use` or anywhere else, from the root.
    pub fn imports(&self) -> Vec<Vec<String>> {
        let mut found = Vec::new();
        for (module, list) in self.lists() {
            for (index, token) in list.iter().enumerate() {
                let begins = word(token).is_some_and(|word| word == "crate" || word == "super");
                // Not `pub(crate)`, nor the second word of `super::super`.
                let continues = index >= 2 && is_separator(&list[index - 2..]);
                if begins && is_separator(&list[index + 1..]) && !continues {
                    paths(&list[index..], module.clone(), &mut found);
                }
            }
        }
        found
    }
}

fn word(token: &TokenTree) -> Option<String> {
    matches!(token, TokenTree::Ident(_)).then(|| token.to_string())
}

fn is(token: &TokenTree, sign: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == sign)
}

fn is_separator(tokens: &[TokenTree]) -> bool {
    matches!(tokens, [first, second, ..] if is(first, ':') && is(second, ':'))
}

/// Follows the path that `tokens` begin with, into every branch of a `use` tree.
fn paths(tokens: &[TokenTree], mut path: Vec<String>, found: &mut Vec<Vec<String>>) {
    match tokens {
        [TokenTree::Group(group), ..] if group.delimiter() == Delimiter::Brace => {
            let inner = Vec::from_iter(group.stream());
            for branch in inner
                .split(|token| is(token, ','))
                .filter(|branch| !branch.is_empty())
            {
                paths(branch, path.clone(), found);
            }
        }
        [TokenTree::Ident(name), rest @ ..] => {
            match name.to_string().as_str() {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                "self" => {}
                name => path.push(name.into()),
            }
            match is_separator(rest) {
                true => paths(&rest[2..], path, found),
                false => found.push(path),
            }
        }
        _ => found.push(path),
    }
}
