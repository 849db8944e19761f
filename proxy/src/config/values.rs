//! Decides between flag, file and default, and remembers which settings were read.

use std::{collections::BTreeMap, path::PathBuf};

use super::{Error, Flags, file, parse, settings, settings::Setting};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GivenBy {
    Flag,
    File,
}

#[derive(Debug)]
struct Given {
    text: String,
    source: GivenBy,
    read: bool,
}

#[derive(Debug, Default)]
pub(super) struct Values {
    pub file: Option<PathBuf>,
    pub manifests: Vec<PathBuf>,
    pub companion: bool,
    /// Every flag counts beside the file.
    pub flags_win: bool,
    given: BTreeMap<&'static str, Given>,
    notices: Vec<String>,
}

impl Values {
    pub fn gather(flags: &Flags) -> Result<Self, Error> {
        let mut values = Self::default();
        for (&name, texts) in &flags.given {
            let paths = texts
                .iter()
                .filter(|text| !text.is_empty())
                .map(PathBuf::from);
            match name {
                "config" => values.file = { paths }.next_back(),
                "manifests" => values.manifests = paths.collect(),
                _ => values.set(name, texts.join(",").trim(), GivenBy::Flag),
            }
        }
        values.companion = values.get("companion", parse::boolean)?;
        values.flags_win = values.get("override-config", parse::boolean)? || values.companion;
        if let Some(path) = values.file.clone() {
            values.merge(file::read(&path)?, flags);
        }
        Ok(values)
    }

    /// kube-proxy drops most flags once it has a file. A companion has no such past to honour,
    /// and needs its flags to differ from the kube-proxy whose file it may share.
    fn merge(&mut self, fields: file::Fields, flags: &Flags) {
        for setting in settings::all() {
            let is_blank = |given: &Given| given.text.is_empty();
            if setting.beats_file {
                if self.given.get(setting.name()).is_some_and(is_blank) {
                    self.given.remove(setting.name());
                }
            } else if !self.flags_win
                && !flags.overriding.contains(setting.name())
                && !setting.help.is_empty()
            {
                self.ignore(setting.name(), "--config replaces this flag");
            }
        }
        for (name, text) in fields.given {
            if !self.given.contains_key(name) {
                self.set(name, &text, GivenBy::File);
            }
        }
        for path in fields.unknown {
            let similar = settings::all()
                .find(|setting| !path.is_empty() && setting.field.eq_ignore_ascii_case(&path));
            let hint = similar.map(|setting| format!("; did you mean {}?", setting.field));
            let notice = format!(
                "ignoring unknown field {path:?}{}",
                hint.unwrap_or_default()
            );
            self.notices.push(notice);
        }
    }

    fn set(&mut self, name: &'static str, text: &str, source: GivenBy) {
        self.given.insert(
            name,
            Given {
                text: text.into(),
                source,
                read: false,
            },
        );
    }

    pub fn source(&self, name: &str) -> Option<GivenBy> {
        self.given.get(name).map(|given| given.source)
    }

    /// Whether someone asked for it. Tools write every default into a file, so there it must differ.
    pub fn is_chosen(&self, name: &str) -> bool {
        self.given.get(name).is_some_and(|given| {
            let is_default = setting(name).is_some_and(|setting| setting.default == given.text);
            !given.text.is_empty() && (given.source == GivenBy::Flag || !is_default)
        })
    }

    pub fn text(&self, name: &str) -> &str {
        match self.given.get(name) {
            Some(given) => &given.text,
            None => setting(name).map_or("", |setting| setting.default),
        }
    }

    pub fn get<T>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<T, Error> {
        debug_assert!(setting(name).is_some(), "no setting is called {name}");
        if let Some(given) = self.given.get_mut(name) {
            given.read = true;
        }
        parse(self.text(name)).map_err(|expected| Error::Value {
            setting: self.label(name),
            value: self.text(name).into(),
            expected,
        })
    }

    /// Forgets what was given, and says so.
    pub fn ignore(&mut self, name: &str, reason: &str) {
        if self.given.contains_key(name) {
            let notice = format!(
                "ignoring {} {:?}: {reason}",
                self.label(name),
                self.text(name)
            );
            self.notices.push(notice);
            self.given.remove(name);
        }
    }

    pub fn notice(&mut self, notice: &str) {
        self.notices.push(notice.into());
    }

    /// Reports whatever was given but never read, so that nothing is dropped silently.
    pub fn take_notices(&mut self) -> Vec<String> {
        for setting in settings::all() {
            match self.given.get(setting.name()) {
                Some(given) if given.read || given.text == setting.default => {}
                _ if setting.help.is_empty() => {
                    self.ignore(setting.name(), "it does not apply to portway")
                }
                _ => self.ignore(setting.name(), "it does not apply in this mode"),
            }
        }
        std::mem::take(&mut self.notices)
    }

    /// The setting as the user wrote it, or would have to.
    fn label(&self, name: &str) -> String {
        let Some(setting) = setting(name) else {
            return name.into();
        };
        match &self.file {
            Some(path) if self.source(name) != Some(GivenBy::Flag) && !setting.field.is_empty() => {
                format!("{name} in {}", path.display())
            }
            _ => format!("--{}", setting.flag),
        }
    }
}

fn setting(name: &str) -> Option<&'static Setting> {
    settings::all().find(|setting| setting.name() == name)
}
