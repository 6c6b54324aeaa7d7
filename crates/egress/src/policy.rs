//! An actor's rules, arranged for looking up.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::sync::Arc;

use hibernal_api::ate::{CredentialHeader, EgressRule};
use hibernal_api::egress::{Protocol, RuleParts, is_host_name};
use hibernal_proxy::Refusal;
use http::HeaderName;
use prost::Message;

use crate::exit::forbidden;

/// Stand-in addresses are in 198.18.0.0/15, which is set aside for tests and never routed. They follow
/// from the names, so those that a suspended process remembers are still good when it wakes.
const STAND_INS: [u8; 2] = [198, 18];
/// Only here does the address tell the name, since plain TCP presents none.
const TCP_STAND_INS: [u8; 2] = [198, 19];

pub struct Rule {
    pub protocol: Protocol,
    pub injections: Vec<Injection>,
    pub client_certificate: bool,
    pub allow_websocket: bool,
}

pub struct Injection {
    pub header: HeaderName,
    pub source: CredentialHeader,
    /// Equal for those that give the same value.
    pub key: Vec<u8>,
}

#[derive(Default)]
pub struct Policy {
    pub allows_all: bool,
    /// By pattern, and then by port. `None` is all ports.
    rules: HashMap<String, HashMap<Option<u16>, Arc<Rule>>>,
    tcp_names: HashMap<Ipv4Addr, String>,
}

impl Policy {
    pub fn new(rules: &[EgressRule]) -> Self {
        let mut policy = Self { allows_all: rules.iter().any(|rule| rule.all.is_some()), ..Self::default() };
        let mut tcp_names = BTreeSet::new();
        for parts in rules.iter().filter_map(EgressRule::parts) {
            let rule = Arc::new(Rule::new(&parts));
            for pattern in parts.hostnames {
                let by_port = policy.rules.entry(pattern.clone()).or_default();
                by_port.extend(parts.ports().map(|port| (port, rule.clone())));
            }
            tcp_names.extend(parts.hostnames.iter().filter(|_| parts.protocol == Protocol::Tcp));
        }
        for name in tcp_names {
            let mut free = candidates(TCP_STAND_INS, name).filter(|it| !policy.tcp_names.contains_key(it));
            if let Some(address) = free.next() {
                policy.tcp_names.insert(address, name.clone());
            }
        }
        policy
    }

    /// The winning rule, if it is for one of these protocols.
    pub fn decide(&self, name: &str, port: u16, protocols: &[Protocol]) -> Result<Arc<Rule>, Refusal> {
        let mut winners = self.matches(name).filter_map(|ports| ports.get(&Some(port)).or(ports.get(&None)));
        match winners.next() {
            Some(rule) if protocols.contains(&rule.protocol) => Ok(rule.clone()),
            Some(rule) => Err(forbidden(format!("its rule is for {}", rule.protocol.field()))),
            None if self.allows_all => {
                let protocol = protocols[0];
                Ok(Arc::new(Rule {
                    protocol,
                    injections: Vec::new(),
                    client_certificate: false,
                    allow_websocket: true,
                }))
            }
            None => Err(forbidden("no rule of the actor's egress policy allows it")),
        }
    }

    /// `None` if no rule has the name.
    pub fn stand_in(&self, name: &str) -> Option<Ipv4Addr> {
        self.matches(name).next()?;
        let for_tcp = self.tcp_names.iter().find(|(_, other)| *other == name);
        for_tcp.map(|(address, _)| *address).or_else(|| candidates(STAND_INS, name).next())
    }

    pub fn tcp_name(&self, address: Ipv4Addr) -> Option<&str> {
        self.tcp_names.get(&address).map(String::as_str)
    }

    /// For the audit log. It may be another name with the same stand-in.
    pub fn likely_name(&self, address: Ipv4Addr) -> Option<&str> {
        let is_its = |name: &&str| !name.contains('*') && candidates(STAND_INS, name).next() == Some(address);
        self.tcp_name(address).or_else(|| self.rules.keys().map(String::as_str).find(is_its))
    }

    /// The closest pattern first.
    fn matches(&self, name: &str) -> impl Iterator<Item = &HashMap<Option<u16>, Arc<Rule>>> {
        let wildcard = name.split_once('.').and_then(|(_, parent)| self.rules.get(&format!("*.{parent}")));
        [self.rules.get(name), wildcard, self.rules.get("*")].into_iter().flatten()
    }
}

impl Rule {
    fn new(parts: &RuleParts<'_>) -> Self {
        let injection = |source: &CredentialHeader| {
            Some(Injection {
                header: source.header.parse().ok()?,
                key: source.encode_to_vec(),
                source: source.clone(),
            })
        };
        Self {
            protocol: parts.protocol,
            injections: parts
                .effects
                .iter()
                .flat_map(|it| &it.replace_headers)
                .filter_map(injection)
                .collect(),
            client_certificate: parts.effects.is_some_and(|effects| effects.client_certificate),
            allow_websocket: parts.allow_websocket,
        }
    }
}

pub fn is_stand_in(address: Ipv4Addr) -> bool {
    [STAND_INS, TCP_STAND_INS].iter().any(|range| address.octets().starts_with(range))
}

/// A name as rules spell it. An address is not a name.
pub fn host_name(presented: &str) -> Result<String, Refusal> {
    let name = presented.strip_suffix('.').unwrap_or(presented).to_ascii_lowercase();
    // Not in a pattern, but real names that a wildcard covers have them.
    let is_name = is_host_name(&name.replace('_', "a"));
    is_name.then_some(name).ok_or_else(|| forbidden("rules allow only host names, and this is not one"))
}

fn candidates([a, b]: [u8; 2], name: &str) -> impl Iterator<Item = Ipv4Addr> + use<> {
    let first = crc32fast::hash(name.as_bytes()) as u16;
    let hosts = (0..=u16::MAX).map(move |step| first.wrapping_add(step).to_be_bytes());
    hosts.map(move |[c, d]| Ipv4Addr::new(a, b, c, d))
}

#[cfg(test)]
mod tests {
    use hibernal_api::ate::{AllPorts, HttpsRule, Ports, TcpRule, TlsPassthroughRule};

    use super::*;

    fn ports(numbers: &[i32]) -> Option<Ports> {
        Some(Ports { all: numbers.is_empty().then_some(AllPorts {}), numbers: numbers.into() })
    }

    #[test]
    fn the_closest_name_wins_and_then_the_closest_port_in_any_order() {
        let https = |name: &str, numbers| {
            let rule =
                HttpsRule { hostnames: vec![name.into()], ports: ports(numbers), ..Default::default() };
            EgressRule { https: Some(rule), ..Default::default() }
        };
        let pass = |name: &str, numbers| {
            let rule = TlsPassthroughRule { hostnames: vec![name.into()], ports: ports(numbers) };
            EgressRule { tls_passthrough: Some(rule), ..Default::default() }
        };
        let mut rules = [https("a.b.c", &[1]), pass("a.b.c", &[]), https("*.b.c", &[2]), pass("*", &[2, 3])];
        for _ in 0..2 {
            let policy = Policy::new(&rules);
            let winner = |name, port| {
                let decision = policy.decide(name, port, &[Protocol::TlsPassthrough, Protocol::Https]);
                decision.map_or("none", |rule| rule.protocol.field())
            };
            assert_eq!([winner("a.b.c", 1), winner("x.b.c", 2)], ["https"; 2]);
            let passed = [winner("a.b.c", 2), winner("x.b.c", 3), winner("x.a.b.c", 2), winner("b.c", 2)];
            assert_eq!(passed, ["tls_passthrough"; 4]);
            assert_eq!(winner("x.b.c", 1), "none");
            assert!(policy.decide("a.b.c", 1, &[Protocol::Http]).is_err());
            rules.reverse();
        }
    }

    #[test]
    fn tcp_names_never_share_an_address() {
        let hostnames: Vec<_> = (0..2000).map(|number| format!("db{}.example", number * 7919)).collect();
        let tcp = TcpRule { hostnames: hostnames.clone(), ports: ports(&[5432]) };
        let policy = Policy::new(&[EgressRule { tcp: Some(tcp), ..Default::default() }]);
        assert!(hostnames.iter().all(|name| policy.tcp_name(policy.stand_in(name).unwrap()) == Some(name)));
        assert_eq!(policy.stand_in("other.example"), None);
    }

    #[test]
    fn no_spelling_of_an_address_is_a_name() {
        assert_eq!(host_name("My_Bucket.Example.COM.").unwrap(), "my_bucket.example.com");
        for other in
            ["10.0.0.1", "127.1", "2130706433", "0x7f.0x1", "0X7F000001", "[::1]", "", "a..b", "*.a", "a b"]
        {
            assert!(host_name(other).is_err(), "{other}");
        }
    }
}
