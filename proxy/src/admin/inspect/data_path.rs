//! A Service's data path, added to the released views beside their own keys.

use std::ops::Deref;

use serde::{Deserialize, Serialize};

use crate::{desired::plan::PathReason, model::DataPath};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WithPath<T> {
    #[serde(flatten)]
    pub view: T,
    /// `None` for a Service that is not served, and in a preview.
    #[serde(flatten)]
    pub path: Option<PathView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PathView {
    pub data_path: DataPath,
    pub data_path_reason: String,
}

impl From<PathReason> for PathView {
    fn from(reason: PathReason) -> Self {
        Self {
            data_path: reason.path(),
            data_path_reason: reason.to_string(),
        }
    }
}

impl std::fmt::Display for PathView {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{}, since {}",
            self.data_path.name(),
            self.data_path_reason
        )
    }
}

impl<T> WithPath<T> {
    pub fn is_on(&self, path: DataPath) -> bool {
        self.path
            .as_ref()
            .is_some_and(|view| view.data_path == path)
    }
}

impl<T> Deref for WithPath<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.view
    }
}
