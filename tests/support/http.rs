//! HTTP by hand, for the requests that the client library would not make, or that must work without it.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use super::{PATIENCE, Provider};

impl Provider {
    /// Returns the status, and the JSON values in the body.
    pub fn http(&self, request: &str, headers: &[(&str, &str)], body: &str) -> (u16, Vec<Value>) {
        let (status, _, body) = self.http_text(request, headers, body);
        (status, serde_json::Deserializer::from_str(&body).into_iter().map(Result::unwrap).collect())
    }

    /// Sends `METHOD PATH`, with a `Host` unless one is given. Returns the status, the head and the body.
    pub fn http_text(&self, request: &str, headers: &[(&str, &str)], body: &str) -> (u16, String, String) {
        // Version 1.0, so that the answer is never chunked.
        let mut head = format!("{request} HTTP/1.0\r\nContent-Length: {}\r\n", body.len());
        if !headers.iter().any(|(name, _)| *name == "Host") {
            head += &format!("Host: {}\r\n", self.node.api());
        }
        head.extend(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));

        let mut socket = TcpStream::connect(self.node.api()).unwrap();
        let mut answer = String::new();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(format!("{head}\r\n{body}").as_bytes()).unwrap();
        socket.read_to_string(&mut answer).unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), head.to_owned(), body.to_owned())
    }
}
