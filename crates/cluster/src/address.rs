//! A server's bind address and the host name that it advertises.

use std::net::{IpAddr, Ipv4Addr, TcpListener};

use anyhow::{Context, Result, ensure};
use url::Url;

#[derive(Debug, clap::Args)]
pub(crate) struct Address {
    /// The address to listen on. Anyone who can reach it can run queries and read files.
    #[arg(long, value_name = "IP", default_value_t = Self::LOOPBACK.bind)]
    bind: IpAddr,
    /// The name under which the other processes reach this one. [default: that address]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
}

impl Address {
    pub(crate) const LOOPBACK: Self = Self { bind: IpAddr::V4(Ipv4Addr::LOCALHOST), host: None };

    /// Formats the bind address as the host part of `HOST:PORT`, with brackets for IPv6.
    pub(crate) fn format_bind_host(&self) -> String {
        match self.bind {
            IpAddr::V4(address) => address.to_string(),
            IpAddr::V6(address) => format!("[{address}]"),
        }
    }

    /// Returns the host to advertise: `--host`, or else the bind address unless it is a wildcard.
    pub(crate) fn get_external_host(&self) -> Result<String> {
        ensure!(
            self.host.is_some() || !self.bind.is_unspecified(),
            "--bind {} needs --host, the host name that this process advertises",
            self.bind
        );
        Ok(self.host.clone().unwrap_or_else(|| self.format_bind_host()))
    }

    /// Binds a listener to `port`, or to any free port if it is 0.
    pub(crate) fn listen(&self, port: u16) -> Result<TcpListener> {
        TcpListener::bind((self.bind, port))
            .with_context(|| format!("cannot listen on {}:{port}", self.format_bind_host()))
    }
}

/// Parses `http://HOST:PORT`, `HOST:PORT` or Ballista's `df://HOST:PORT`.
pub(crate) fn parse_scheduler_url(text: &str) -> Result<Url> {
    let address = ["http://", "df://"].iter().find_map(|scheme| text.strip_prefix(scheme));
    let url = Url::parse(&format!("http://{}", address.unwrap_or(text))).ok();
    url.filter(|url| url.port().is_some() && url.path() == "/")
        .context("expected the form http://HOST:PORT")
}
