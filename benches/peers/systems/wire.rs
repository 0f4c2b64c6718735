//! A TCP connection on loopback, whose input is read in place.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use crate::Outcome;
use crate::process::{PATIENCE, retry};

const BUFFER_BYTES: usize = 1 << 20;

pub struct Wire {
    stream: TcpStream,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// What the next `flush` sends.
    pub out: Vec<u8>,
}

impl Wire {
    /// Waits for the port to open.
    pub fn connect(port: u16) -> Outcome<Wire> {
        let stream = retry(|| Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Wire { stream, buffer: vec![0; BUFFER_BYTES], start: 0, end: 0, out: Vec::new() })
    }

    pub fn flush(&mut self) -> Outcome<()> {
        self.stream.write_all(&self.out)?;
        self.out.clear();
        Ok(())
    }

    pub fn send(&mut self, bytes: &[u8]) -> Outcome<()> {
        self.out.extend_from_slice(bytes);
        self.flush()
    }

    pub fn has_input(&self) -> bool {
        self.start < self.end
    }

    /// Without its line end.
    pub fn line(&mut self) -> Outcome<&[u8]> {
        loop {
            if let Some(length) = memchr::memchr(b'\n', &self.buffer[self.start..self.end]) {
                return Ok(self.take(length + 1)?.trim_ascii_end());
            }
            self.fill()?;
        }
    }

    pub fn take(&mut self, length: usize) -> Outcome<&[u8]> {
        while self.end - self.start < length {
            self.fill()?;
        }
        self.start += length;
        Ok(&self.buffer[self.start - length..self.start])
    }

    fn fill(&mut self) -> Outcome<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        match self.stream.read(&mut self.buffer[self.end..])? {
            0 => return Err("the server closed the connection".into()),
            length => self.end += length,
        }
        Ok(())
    }
}
