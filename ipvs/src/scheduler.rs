use std::{fmt, str::FromStr};

/// The kernel's `IP_VS_SCHEDNAME_MAXLEN`, less the terminating NUL.
const MAX_LEN: usize = 15;

/// A scheduler's name. Only the kernel knows whether it exists.
///
/// ```
/// use portway_ipvs::Scheduler;
///
/// assert_eq!("wrr".parse(), Ok(Scheduler::WRR));
/// assert!("round robin".parse::<Scheduler>().is_err());
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Scheduler([u8; MAX_LEN]);

/// The text cannot be a scheduler's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a scheduler name has 1 to 15 letters, digits, dashes or underscores")]
pub struct InvalidScheduler;

impl Scheduler {
    /// Round robin.
    pub const RR: Self = Self::padded("rr");
    /// Weighted round robin.
    pub const WRR: Self = Self::padded("wrr");
    /// Least connections.
    pub const LC: Self = Self::padded("lc");
    /// Weighted least connections.
    pub const WLC: Self = Self::padded("wlc");
    /// Source hashing.
    pub const SH: Self = Self::padded("sh");
    /// Maglev hashing.
    pub const MH: Self = Self::padded("mh");

    const fn padded(name: &str) -> Self {
        let mut bytes = [0; MAX_LEN];
        let (head, _) = bytes.split_at_mut(name.len());
        head.copy_from_slice(name.as_bytes());
        Self(bytes)
    }

    /// The name as `ipvsadm` spells it.
    pub fn as_str(&self) -> &str {
        until_nul(&self.0).unwrap_or_default()
    }
}

/// The text of a NUL-terminated or NUL-padded field.
pub(crate) fn until_nul(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes.split(|&byte| byte == 0).next()?).ok()
}

impl Default for Scheduler {
    fn default() -> Self {
        Self::RR
    }
}

impl FromStr for Scheduler {
    type Err = InvalidScheduler;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-');
        if (1..=MAX_LEN).contains(&name.len()) && name.bytes().all(allowed) {
            Ok(Self::padded(name))
        } else {
            Err(InvalidScheduler)
        }
    }
}

impl TryFrom<&str> for Scheduler {
    type Error = InvalidScheduler;

    fn try_from(name: &str) -> Result<Self, Self::Error> {
        name.parse()
    }
}

impl fmt::Display for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}
