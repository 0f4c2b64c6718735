//! `--dial-via`: other addresses by which to reach cores.

use hourglass_runtime::address::HostPort;

/// Addresses that cores advertise, each with the one to dial in its place.
#[derive(Clone, Debug, Default)]
pub struct Detours(pub Vec<(HostPort, HostPort)>);

impl Detours {
    pub fn route(&self, address: String) -> String {
        let wanted = address.parse::<HostPort>().ok();
        let detour = self.0.iter().find(|(advertised, _)| Some(advertised) == wanted.as_ref());
        detour.map_or(address, |(_, other)| other.to_string())
    }
}
