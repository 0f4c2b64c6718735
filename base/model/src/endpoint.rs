//! Where a service is: its exact endpoint, and the looser ways in which a user may name one.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use crate::{NameError, ProviderName, ServiceName};

/// The longest DNS name.
const MAX_HOST_BYTES: usize = 253;

/// One service on one provider, written `PROVIDER/NAME`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Endpoint {
    pub provider: ProviderName,
    pub service: ServiceName,
}

/// A provider, by its name or by where it listens.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Host {
    Name(ProviderName),
    /// `HOST:PORT`, with an IPv6 address in brackets.
    Address(String),
}

/// An endpoint as a user may write it: `PROVIDER` or `HOST:PORT`, with or without `/NAME`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointRef {
    pub host: Host,
    pub service: Option<ServiceName>,
}

serde_as_text!(Endpoint, Host, EndpointRef);

impl FromStr for Endpoint {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let (provider, service) =
            text.split_once('/').ok_or_else(|| NameError::new("endpoint", text, "write it as PROVIDER/NAME"))?;
        Ok(Self { provider: provider.parse()?, service: service.parse()? })
    }
}

impl FromStr for Host {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let Some((host, port)) = text.rsplit_once(':') else {
            return text.parse().map(Self::Name);
        };
        let host_is_valid = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(inner) => inner.parse::<Ipv6Addr>().is_ok(),
            None => {
                (1..=MAX_HOST_BYTES).contains(&host.len())
                    && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            }
        };
        if !host_is_valid {
            return Err(NameError::new("address", text, "write HOST:PORT, with an IPv6 address in brackets"));
        }
        match port.parse::<u16>() {
            Ok(port @ 1..) => Ok(Self::Address(format!("{host}:{port}"))),
            _ => Err(NameError::new("address", text, "its port must be a number from 1 to 65535")),
        }
    }
}

impl FromStr for EndpointRef {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        match text.split_once('/') {
            Some((scheme, rest)) if scheme.ends_with(':') && rest.starts_with('/') => {
                Err(NameError::new("endpoint", text, "it is a URL; write PROVIDER/NAME, HOST:PORT or HOST:PORT/NAME"))
            }
            Some((host, service)) => Ok(Self { host: host.parse()?, service: Some(service.parse()?) }),
            None => Ok(Self { host: text.parse()?, service: None }),
        }
    }
}

impl From<Endpoint> for EndpointRef {
    fn from(endpoint: Endpoint) -> Self {
        Self { host: Host::Name(endpoint.provider), service: Some(endpoint.service) }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.provider, self.service)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl fmt::Display for EndpointRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.service {
            Some(service) => write!(f, "{}/{service}", self.host),
            None => self.host.fmt(f),
        }
    }
}
