//! What portway aims for, and whether the results meet it.

use super::dataset::Shape;
use super::results::{Figure, Key, Results, Series, quantile, rounded, title};
use crate::world::Kind;

/// Proxy, figure, what was measured, the target and the verdict.
pub type Verdict = [String; 5];

/// What was measured, the target, and whether it is met. `None` is a figure without a target.
type Finding = (String, String, Option<bool>);

/// A verdict for every figure of portway's that has something to be held against.
pub fn judge(results: &Results) -> Vec<Verdict> {
    let mut own: Vec<_> = (results.series.iter())
        .filter(|(key, _)| key.proxy.is_portway())
        .collect();
    own.sort_by_key(|(key, _)| (key.proxy, key.emulated, key.figure, key.shape));
    let mut verdicts = Vec::new();
    for (&key, series) in own {
        let subject = Subject {
            results,
            key,
            series,
        };
        let findings = match series.is_over() {
            true => vec![Some((
                series.headline(key.figure),
                String::new(),
                Some(false),
            ))],
            false => vec![
                subject.lead(),
                subject.parity(),
                subject.growth(),
                subject.alone(),
            ],
        };
        for (measured, target, met) in findings.into_iter().flatten() {
            verdicts.push([
                format!("{}, {}", title(key.proxy), key.place()),
                format!("{}, {}", key.figure.title(), key.shape),
                measured,
                target,
                met.map_or("", |met| if met { "met" } else { "**missed**" })
                    .to_owned(),
            ]);
        }
    }
    verdicts
}

struct Subject<'a> {
    results: &'a Results,
    key: Key,
    series: &'a Series,
}

impl Subject<'_> {
    fn of(&self, proxy: Kind) -> Option<&Series> {
        self.results.series.get(&Key { proxy, ..self.key })
    }

    /// Against kube-proxy's IPVS mode on the IPVS path, else against its best mode for the figure.
    fn lead(&self) -> Option<Finding> {
        use Kind::{KubeProxyIptables, KubeProxyIpvs, KubeProxyNftables};
        let ipvs = self.key.proxy.uses_ipvs();
        let (on_ipvs, on_nftables) = match self.key.figure {
            Figure::ColdStart => (25.0, 5.0),
            Figure::Change => (100.0, 50.0),
            Figure::Peak | Figure::PeakWithChildren => (4.0, 8.0),
            Figure::IdleCpu if ipvs => (10.0, 0.0),
            _ => return None,
        };
        let (target, peers): (_, &[Kind]) = match ipvs {
            true => (on_ipvs, &[KubeProxyIpvs]),
            false => (
                on_nftables,
                &[KubeProxyIptables, KubeProxyNftables, KubeProxyIpvs],
            ),
        };
        let (peer, best) = (peers.iter())
            .filter_map(|&peer| Some((peer, self.of(peer)?)))
            .min_by(|a, b| a.1.median().total_cmp(&b.1.median()))?;
        let ratio = best.median() / self.series.median();
        let bound = if best.is_over() { "over " } else { "" };
        let measured = match ratio.is_finite() {
            true => format!("{bound}{}× better than {}", rounded(ratio), title(peer)),
            false => "too little to measure".to_owned(),
        };
        // A peer that was cut short cannot show a miss.
        let met = best.median() >= target * self.series.median();
        Some((
            measured,
            format!("{target}×"),
            (met || !best.is_over()).then_some(met),
        ))
    }

    /// Connections, against kube-proxy on the same kernel path.
    fn parity(&self) -> Option<Finding> {
        let worse = match self.key.figure {
            Figure::ConnectClusterIp | Figure::ConnectNodePort => 1.0,
            Figure::ThroughputClusterIp | Figure::ThroughputNodePort => -1.0,
            _ => return None,
        };
        let peer = match self.key.proxy.uses_ipvs() {
            true => Kind::KubeProxyIpvs,
            false => Kind::KubeProxyNftables,
        };
        let theirs = self.steadied(Key {
            proxy: peer,
            ..self.key
        })?;
        let percent = 100.0 * (self.steadied(self.key)? / theirs - 1.0);
        let measured = format!("{percent:+.1}% against {}", title(peer));
        Some((
            measured,
            "at most 5% worse".to_owned(),
            Some(worse * percent <= 5.0),
        ))
    }

    /// A figure's median. For connections, that of its ratio to the same round's control.
    fn steadied(&self, key: Key) -> Option<f64> {
        let figure = match key.figure {
            Figure::ConnectClusterIp | Figure::ConnectNodePort => Figure::ConnectControl,
            Figure::ThroughputClusterIp | Figure::ThroughputNodePort => Figure::ThroughputControl,
            _ => return Some(self.results.series.get(&key)?.median()),
        };
        let [own, control] = [key, Key { figure, ..key }].map(|key| self.results.series.get(&key));
        let (Series::Samples(own), Series::Samples(control)) = (own?, control?) else {
            return None;
        };
        let ratios = own.iter().zip(control).map(|(own, control)| own / control);
        Some(quantile(&Vec::from_iter(ratios), 0.5))
    }

    /// Against the smallest size at which the figure was taken.
    fn growth(&self) -> Option<Finding> {
        let is_base = |key: &Key| {
            key.shape < self.key.shape
                && Key {
                    shape: self.key.shape,
                    ..*key
                } == self.key
        };
        let base = self.results.series.keys().find(|key| is_base(key))?;
        let endpoints = |shape: Shape| f64::from(shape.services * shape.endpoints);
        let input = endpoints(self.key.shape) / endpoints(base.shape);
        let is_tenfold = input == 10.0 && base.shape.endpoints == self.key.shape.endpoints;
        let most = match self.key.figure {
            Figure::ColdStart => is_tenfold.then_some(12.0),
            Figure::Change => is_tenfold.then_some(1.5),
            Figure::Peak => Some(input),
            Figure::ConnectClusterIp | Figure::ConnectNodePort => None,
            _ => return None,
        };
        let ratio = self.steadied(self.key)? / self.steadied(*base)?;
        Some((
            format!("{}× that at {}", rounded(ratio), base.shape),
            most.map(|most| format!("at most {}×", rounded(most)))
                .unwrap_or_default(),
            most.map(|most| ratio <= most),
        ))
    }

    /// Targets that need no peer.
    fn alone(&self) -> Option<Finding> {
        let (figure, median) = (self.key.figure, self.series.median());
        match (figure, self.series) {
            (Figure::IdleCpu, _) if !self.key.proxy.uses_ipvs() => Some((
                figure.show(median),
                "under 0.5%".to_owned(),
                Some(median < 0.5),
            )),
            (Figure::TcpProbeCpu | Figure::HttpProbeCpu, _) => Some((
                figure.show(median),
                "under 10%".to_owned(),
                Some(median < 10.0),
            )),
            (Figure::FirstKubernetes | Figure::FirstDns, _) => {
                let all = Key {
                    figure: Figure::ColdStart,
                    ..self.key
                };
                let share = median / self.results.series.get(&all)?.median();
                let measured = format!("{:.0}% of the cold start", 100.0 * share);
                // Asking all the others takes a while, even if they were ready just as soon.
                Some((measured, "under 90%".to_owned(), Some(share < 0.9)))
            }
            (Figure::WideChange | Figure::StreamChange, Series::Samples(samples)) => {
                let fifth = samples.len().div_ceil(5);
                let [early, late] = [&samples[..fifth], &samples[samples.len() - fifth..]]
                    .map(|samples| quantile(samples, 0.5));
                let measured = format!(
                    "p99 {}; median {} in the first fifth, {} in the last",
                    figure.show(quantile(samples, 0.99)),
                    figure.show(early),
                    figure.show(late),
                );
                // Under a backlog the wait grows with time, to nine times as long between these two.
                Some((measured, "no backlog".to_owned(), Some(late <= 3.0 * early)))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The measurement and the verdict for a cold start of two seconds.
    fn against(peers: [(Kind, Series); 2]) -> (String, String) {
        let mut results = Results::default();
        let own = (Kind::PortwayNftables, Series::Samples(vec![2.0]));
        for (proxy, series) in peers.into_iter().chain([own]) {
            let key = Key::new(false, proxy, Shape::of(10), Figure::ColdStart);
            results.series.insert(key, series);
        }
        let [_, _, measured, _, verdict] = judge(&results).remove(0);
        (measured, verdict)
    }

    #[test]
    fn the_best_mode_sets_the_bar_and_a_capped_one_is_a_lower_bound() {
        let over = |seconds| Series::Over(Duration::from_secs(seconds));
        let (iptables, nftables) = (Kind::KubeProxyIptables, Kind::KubeProxyNftables);
        assert_eq!(
            against([
                (iptables, Series::Samples(vec![8.0])),
                (nftables, over(100))
            ]),
            (
                "4.00× better than kube-proxy iptables".into(),
                "**missed**".into()
            )
        );
        assert_eq!(
            against([(iptables, over(200)), (nftables, over(100))]),
            (
                "over 50.0× better than kube-proxy nftables".into(),
                "met".into()
            )
        );
        assert_eq!(against([(iptables, over(4)), (nftables, over(4))]).1, "");
    }
}
