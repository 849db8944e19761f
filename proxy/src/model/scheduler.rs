//! How new connections are spread over backends.

use std::{fmt, str::FromStr};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    #[default]
    Rr,
    Wrr,
    Lc,
    Wlc,
    Lblc,
    Lblcr,
    Dh,
    Sh,
    Mh,
    Sed,
    Nq,
    Fo,
    Ovf,
    Twos,
}

impl Algorithm {
    pub const ALL: [Self; 14] = [
        Self::Rr,
        Self::Wrr,
        Self::Lc,
        Self::Wlc,
        Self::Lblc,
        Self::Lblcr,
        Self::Dh,
        Self::Sh,
        Self::Mh,
        Self::Sed,
        Self::Nq,
        Self::Fo,
        Self::Ovf,
        Self::Twos,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rr => "rr",
            Self::Wrr => "wrr",
            Self::Lc => "lc",
            Self::Wlc => "wlc",
            Self::Lblc => "lblc",
            Self::Lblcr => "lblcr",
            Self::Dh => "dh",
            Self::Sh => "sh",
            Self::Mh => "mh",
            Self::Sed => "sed",
            Self::Nq => "nq",
            Self::Fo => "fo",
            Self::Ovf => "ovf",
            Self::Twos => "twos",
        }
    }

    /// Whether it hashes the client, and so takes `hash-port` and `no-fallback`.
    pub fn hashes_source(self) -> bool {
        matches!(self, Self::Sh | Self::Mh)
    }

    /// Whether nftables cannot express it.
    pub fn needs_ipvs(self) -> bool {
        !matches!(self, Self::Rr | Self::Wrr) && !self.hashes_source()
    }

    /// The nearest algorithm that honours weights.
    pub fn weighted(self) -> Self {
        match self {
            Self::Rr | Self::Dh => Self::Wrr,
            Self::Lc => Self::Wlc,
            other => other,
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Algorithm {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .find(|algorithm| algorithm.name().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| format!("expected one of {}", Self::ALL.map(Self::name).join(", ")))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Scheduler {
    pub algorithm: Algorithm,
    /// Hash the client's port as well as its address.
    pub hash_port: bool,
    /// Try another backend when the hashed one takes no connections.
    pub fallback: bool,
}

impl From<Algorithm> for Scheduler {
    fn from(algorithm: Algorithm) -> Self {
        Self {
            algorithm,
            hash_port: false,
            fallback: algorithm.hashes_source(),
        }
    }
}

impl Default for Scheduler {
    fn default() -> Self {
        Algorithm::default().into()
    }
}

/// As the annotation spells it.
impl fmt::Display for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.algorithm)?;
        if self.hash_port {
            f.write_str(" hash-port")?;
        }
        if self.algorithm.hashes_source() && !self.fallback {
            f.write_str(" no-fallback")?;
        }
        Ok(())
    }
}
