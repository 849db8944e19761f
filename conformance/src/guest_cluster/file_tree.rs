//! The files of a disk or an image, listed first so that their hash can spare building it.

use std::collections::BTreeMap;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

/// By path from the tree's top.
#[derive(Default, Hash)]
pub struct FileTree(BTreeMap<PathBuf, TreeEntry>);

#[derive(Hash)]
enum TreeEntry {
    Copy {
        source: PathBuf,
        modified: SystemTime,
    },
    Contents(Vec<u8>),
    Link(PathBuf),
    Folder,
}

impl FileTree {
    /// Adds a file, or a folder with all that it holds.
    pub fn copy(&mut self, source: &Path, path: impl Into<PathBuf>) -> Result<()> {
        let path = path.into();
        let metadata =
            fs::metadata(source).with_context(|| format!("reading {}", source.display()))?;
        if metadata.is_dir() {
            return fs::read_dir(source)?.try_for_each(|entry| {
                let entry = entry?;
                self.copy(&entry.path(), path.join(entry.file_name()))
            });
        }
        let (source, modified) = (source.to_owned(), metadata.modified()?);
        self.0.insert(path, TreeEntry::Copy { source, modified });
        Ok(())
    }

    /// Adds a file that anyone may read and run.
    pub fn write(&mut self, path: &str, contents: impl Into<Vec<u8>>) {
        (self.0).insert(path.into(), TreeEntry::Contents(contents.into()));
    }

    pub fn link(&mut self, path: &str, to: &str) {
        self.0.insert(path.into(), TreeEntry::Link(to.into()));
    }

    pub fn folders(&mut self, paths: &[&str]) {
        (self.0).extend(paths.iter().map(|path| (path.into(), TreeEntry::Folder)));
    }

    /// Adds programs to `folder`, and the libraries that they need.
    pub fn programs(&mut self, folder: &str, programs: &[PathBuf]) -> Result<()> {
        for program in programs {
            let name = program.file_name().context("no program")?;
            self.copy(program, Path::new(folder).join(name))?;
        }
        self.libraries(programs)
    }

    pub fn libraries(&mut self, programs: &[PathBuf]) -> Result<()> {
        // It fails for a static program, which needs nothing.
        let listing = Command::new("ldd").args(programs).output()?.stdout;
        for line in String::from_utf8(listing)?.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [name, "=>", "not", "found"] => bail!("this machine lacks {name}"),
                [name, "=>", source, _] if !name.starts_with('/') => {
                    self.copy(source.as_ref(), Path::new(LIBRARIES).join(name))?;
                }
                [loader, .., _] if loader.starts_with('/') => {
                    self.copy(loader.as_ref(), &loader[1..])?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Adds iptables, whose plain names mean the nft back end, as on Debian.
    pub fn iptables(&mut self) -> Result<()> {
        let programs = on_path(&["xtables-nft-multi", "xtables-legacy-multi"])?;
        self.programs("usr/bin", &programs)?;
        for family in ["iptables", "ip6tables"] {
            for job in ["", "-save", "-restore"] {
                for (infix, back_end) in [("", "nft"), ("-nft", "nft"), ("-legacy", "legacy")] {
                    let program = format!("xtables-{back_end}-multi");
                    self.link(&format!("usr/bin/{family}{infix}{job}"), &program);
                }
            }
        }
        let folder = format!("{LIBRARIES}/xtables");
        let source = env::var("XTABLES_LIBDIR").unwrap_or(format!("/{folder}"));
        let extensions = fs::read_dir(source)?.map(|entry| Ok(entry?.path()));
        self.programs(&folder, &extensions.collect::<Result<Vec<_>>>()?)?;
        self.copy("/etc/protocols".as_ref(), "etc/protocols")
    }

    pub fn build(&self) -> Result<TempDir> {
        let top = TempDir::new()?;
        let public = || fs::Permissions::from_mode(0o755);
        fs::set_permissions(&top, public())?;
        for (path, entry) in &self.0 {
            let path = top.path().join(path);
            fs::create_dir_all(path.parent().context("no folder")?)?;
            let built = match entry {
                TreeEntry::Copy { source, .. } => fs::copy(source, &path).map(drop),
                TreeEntry::Contents(contents) => {
                    fs::write(&path, contents).and_then(|()| fs::set_permissions(&path, public()))
                }
                TreeEntry::Link(to) => symlink(to, &path),
                TreeEntry::Folder => fs::create_dir_all(&path),
            };
            built.with_context(|| format!("making {}", path.display()))?;
        }
        Ok(top)
    }
}

/// Where these programs are.
pub fn on_path(names: &[&str]) -> Result<Vec<PathBuf>> {
    let folders = env::var_os("PATH").unwrap_or_default();
    let find = |name: &&str| {
        let mut candidates = env::split_paths(&folders).map(|folder| folder.join(name));
        let found = candidates.find(|candidate| candidate.is_file());
        found.with_context(|| format!("{name} is not on the PATH"))
    };
    names.iter().map(find).collect()
}
