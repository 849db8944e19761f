//! What happens to one client's connection, and why.

mod client;
mod miss;
mod route;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub use self::{
    client::{Client, ClientKind},
    route::{Choice, ClientRoute, Entrance, Outcome},
};
use super::{Identity, ServiceView, Source, Target};
use crate::{
    desired::{catalog::Catalog, plan::ServicePlan},
    model::{Family, Protocol, ServiceKey, Socket, Warning},
};

/// So that a question about a much-contested address stays cheap.
const MAX_CLAIMANTS: usize = 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub target: Target,
    pub from: Option<Source>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Explanation {
    pub services: Vec<Answer>,
    /// Why nothing matches, and what may have been meant.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    #[serde(flatten)]
    pub id: Identity,
    pub routes: Vec<ClientRoute>,
    /// Why there are no routes.
    pub unserved: Option<String>,
    pub warnings: Vec<Warning>,
}

impl Explanation {
    pub fn routes(&self) -> impl Iterator<Item = &ClientRoute> {
        self.services.iter().flat_map(|answer| &answer.routes)
    }

    pub fn is_forwarded(&self) -> bool {
        self.routes().next().is_some()
            && self
                .routes()
                .all(|route| route.outcome == Outcome::Forwarded)
    }
}

pub fn explain(
    catalog: &Catalog,
    plan: impl Fn(&ServiceKey) -> ServicePlan,
    question: &Question,
) -> Explanation {
    let sockets: Vec<_> = match question.target {
        Target::Address(address, asked) => (Protocol::ALL.into_iter())
            .filter(|protocol| asked.is_none_or(|asked| asked == *protocol))
            .map(|protocol| Socket::new(address.ip(), address.port(), protocol))
            .collect(),
        Target::Service(_) => Vec::new(),
    };
    let mut keys = match &question.target {
        Target::Service(selector) => selector.keys(),
        Target::Address(..) => (sockets.iter())
            .flat_map(|socket| catalog.claimants(*socket).take(MAX_CLAIMANTS))
            .cloned()
            .collect(),
    };
    keys.retain(|key| catalog.service(key).is_some());
    keys.sort();
    keys.dedup();

    let family = match question.from {
        Some(Source::Address(address)) => Some(Family::of(address)),
        _ => None,
    };
    let is_asked = |frontend: Socket| {
        (sockets.is_empty() || sockets.contains(&frontend))
            && family.is_none_or(|family| family == frontend.family())
    };
    let answer = |key: &ServiceKey| {
        let plan = plan(key);
        let view = ServiceView::new(catalog, key, &plan);
        let routes = route::routes(catalog, key, (&plan, &view), is_asked, question.from);
        let otherwise = || match (sockets.first(), family) {
            (None, Some(family)) => format!("it has no {family} address for this client"),
            (Some(socket), _) => miss::why_not_at(catalog, key, *socket),
            (None, None) => String::new(),
        };
        Answer {
            unserved: (routes.is_empty()).then(|| view.unserved.unwrap_or_else(otherwise)),
            id: view.id,
            routes,
            warnings: view.warnings,
        }
    };
    let mut services: Vec<_> = keys.iter().map(answer).collect();
    // The one that answers comes before those that lost to it.
    services.sort_by_key(|answer| answer.routes.is_empty());
    Explanation {
        notes: match services.is_empty() {
            true => miss::why_nothing(catalog, &question.target, &plan),
            false => Vec::new(),
        },
        services,
    }
}
