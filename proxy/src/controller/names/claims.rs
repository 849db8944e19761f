//! Who asks for which name, and who gets it.

use std::{collections::HashMap, fmt, net::IpAddr};

use crate::model::{DnsName, Name, Reason, Service, Warning};

/// A headless Service of ours: the last label of every name that it answers.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Parent {
    pub namespace: Name,
    pub name: Name,
}

impl fmt::Display for Parent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NameClaim {
    pub service: Service,
    pub name: DnsName,
    /// At most one per family.
    pub addresses: Vec<IpAddr>,
}

impl NameClaim {
    pub fn parent(&self) -> Parent {
        Parent {
            namespace: self.service.key.namespace.clone(),
            name: self.name.parent.clone(),
        }
    }

    pub fn warning(&self, reason: Reason, problem: &str) -> Warning {
        let host = self
            .name
            .host
            .as_ref()
            .map_or_else(String::new, |host| format!("{host}."));
        let parent = &self.name.parent;
        Warning::new(
            reason,
            format!("portway.dev/dns-name: {host}{parent} is not published: {problem}"),
        )
    }
}

/// Splits the claims under one parent into those to publish and those to refuse. The oldest wins.
pub fn judge(claims: &[NameClaim]) -> (Vec<&NameClaim>, Vec<(&NameClaim, Warning)>) {
    let mut claims: Vec<_> = claims.iter().collect();
    claims.sort_by_key(|claim| (claim.service.created, &claim.service.key));
    let mut holders = HashMap::new();
    let (mut granted, mut refused) = (Vec::new(), Vec::new());
    for claim in claims {
        if claim.addresses.is_empty() {
            let problem = "there is no address to publish; it needs a ClusterIP, or a vip that the controller's --vip-cidrs allows";
            refused.push((claim, claim.warning(Reason::IneffectiveAnnotation, problem)));
            continue;
        }
        let holder: &NameClaim = holders.entry(&claim.name.host).or_insert(claim);
        if holder.service.key == claim.service.key {
            granted.push(claim);
        // A derived Service may have inherited its import's annotation, and then means the same.
        } else if holder.addresses != claim.addresses {
            let key = &holder.service.key;
            let problem = format!("the older {} {key} has it; choose another name", key.kind);
            refused.push((claim, claim.warning(Reason::NameConflict, &problem)));
        }
    }
    (granted, refused)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Kind, ObjectKey, Origin};

    #[test]
    fn the_oldest_claim_with_an_address_holds_a_name() {
        let claim = |name, created, host: &str, last: &[u8]| NameClaim {
            service: Service {
                created,
                ..Service::new(ObjectKey::new(Origin::Api, Kind::Service, "shop", name))
            },
            name: DnsName {
                host: Some(host.into()),
                parent: "db".into(),
            },
            addresses: last.iter().map(|last| [10, 0, 0, *last].into()).collect(),
        };
        let claims = [
            claim("late", 3, "a", &[3]),
            claim("bare", 1, "a", &[]),
            claim("old", 2, "a", &[2]),
            claim("twin", 4, "a", &[2]),
            claim("other", 5, "b", &[5]),
        ];
        let (granted, refused) = judge(&claims);
        assert_eq!(granted, [&claims[2], &claims[4]]);
        let refused: Vec<_> = refused
            .iter()
            .map(|(c, w)| (&*c.service.key.name, w.reason))
            .collect();
        assert_eq!(
            refused,
            [
                ("bare", Reason::IneffectiveAnnotation),
                ("late", Reason::NameConflict)
            ]
        );
    }
}
