//! The container image, unpacked as a runtime would unpack it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::items;

const FOLDER: &str = "/run/image";

pub struct Image {
    pub name: String,
    pub root: PathBuf,
    /// `Entrypoint`, `Env` and the like.
    pub config: Value,
}

impl Image {
    /// Makes an OCI archive the image that [`Self::unpacked`] finds.
    pub fn unpack(archive: &Path) -> Result<()> {
        untar(archive, Path::new(FOLDER))?;
        let (_, manifest) = Self::index()?;
        items(&manifest["layers"]).try_for_each(|layer| untar(&blob(layer)?, &root()))
    }

    pub fn unpacked() -> Result<Self> {
        let (name, manifest) = Self::index()?;
        Ok(Self {
            name,
            root: root(),
            config: read(&blob(&manifest["config"])?)?["config"].take(),
        })
    }

    /// The image's name and manifest.
    fn index() -> Result<(String, Value)> {
        let entry = read(&Path::new(FOLDER).join("index.json"))?["manifests"][0].take();
        let name = entry["annotations"]["org.opencontainers.image.ref.name"].as_str();
        let name = name.context("the image has no name")?;
        Ok((name.to_owned(), read(&blob(&entry)?)?))
    }
}

fn root() -> PathBuf {
    Path::new(FOLDER).join("root")
}

fn blob(descriptor: &Value) -> Result<PathBuf> {
    let digest = descriptor["digest"].as_str().context("no digest")?;
    Ok(Path::new(FOLDER)
        .join("blobs")
        .join(digest.replace(':', "/")))
}

fn read(path: &Path) -> Result<Value> {
    let bytes = fs::read(path).with_context(|| format!("reading {}", path.display()))?;
    Ok(serde_json::from_slice(&bytes)?)
}

fn untar(archive: &Path, into: &Path) -> Result<()> {
    fs::create_dir_all(into)?;
    let mut tar = Command::new("tar");
    let status = tar.arg("-xf").arg(archive).arg("-C").arg(into).status()?;
    ensure!(status.success(), "cannot unpack {}", archive.display());
    Ok(())
}
