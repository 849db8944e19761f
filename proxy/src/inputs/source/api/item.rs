//! Our wire types, dressed as resources for kube's watcher.

use std::{borrow::Cow, fmt, marker::PhantomData};

use kube::{
    Resource,
    core::{DynamicResourceScope, ObjectMeta},
};
use serde::{Deserialize, Deserializer};

use crate::{
    inputs::source::wire::{Decoded, Raw, Wire},
    model::Origin,
};

/// Where the API server keeps a kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    pub group: &'static str,
    pub version: &'static str,
    pub plural: &'static str,
}

const fn v1(group: &'static str, plural: &'static str) -> Location {
    Location {
        group,
        version: "v1",
        plural,
    }
}

pub const SERVICES: Location = v1("", "services");
pub const NODES: Location = v1("", "nodes");
pub const SLICES: Location = v1("discovery.k8s.io", "endpointslices");

impl Location {
    pub fn path(self) -> String {
        match self.group {
            "" => format!("/api/{}/{}", self.version, self.plural),
            group => format!("/apis/{group}/{}/{}", self.version, self.plural),
        }
    }
}

/// The object of a watch event, converted as it was read.
pub struct Item<W> {
    /// Only `resourceVersion` is set.
    meta: ObjectMeta,
    pub decoded: Decoded,
    wire: PhantomData<fn() -> W>,
}

impl<'de, W: Wire> Deserialize<'de> for Item<W> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (decoded, resource_version) = Raw::<W>::deserialize(deserializer)?.decode(Origin::Api);
        Ok(Self {
            meta: ObjectMeta {
                resource_version,
                ..ObjectMeta::default()
            },
            decoded,
            wire: PhantomData,
        })
    }
}

impl<W> Clone for Item<W> {
    fn clone(&self) -> Self {
        Self {
            meta: self.meta.clone(),
            decoded: self.decoded.clone(),
            wire: PhantomData,
        }
    }
}

impl<W> fmt::Debug for Item<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.decoded.fmt(f)
    }
}

impl<W: Wire> Resource for Item<W> {
    type DynamicType = Location;
    type Scope = DynamicResourceScope;

    fn kind(_: &Location) -> Cow<'_, str> {
        W::KIND.to_string().into()
    }

    fn group(location: &Location) -> Cow<'_, str> {
        location.group.into()
    }

    fn version(location: &Location) -> Cow<'_, str> {
        location.version.into()
    }

    fn plural(location: &Location) -> Cow<'_, str> {
        location.plural.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}
