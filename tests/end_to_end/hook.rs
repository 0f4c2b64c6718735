//! An HTTP server that takes webhooks.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::support::wait_for;

/// It keeps each post's key and body, whatever it then answers, unless the body is over its limit.
#[derive(Clone)]
pub struct Hook {
    pub url: String,
    pub status: Arc<AtomicU16>,
    pub max_bytes: Arc<AtomicUsize>,
    /// After this many posts it answers 500.
    pub max_posts: Arc<AtomicUsize>,
    /// Each with its line end.
    pub headers: Arc<Mutex<String>>,
    pub posts: Arc<Mutex<Vec<(String, String)>>>,
}

impl Hook {
    pub fn answering(status: u16) -> Hook {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/hook?key=secret", listener.local_addr().unwrap());
        let [max_bytes, max_posts] = [usize::MAX; 2].map(|most| Arc::new(most.into()));
        let status = Arc::new(status.into());
        let headers = Arc::default();
        let posts = Arc::default();
        let hook = Hook { url, status, max_bytes, max_posts, headers, posts };
        let serving = hook.clone();
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|socket| _ = serving.serve(BufReader::new(socket)))
        });
        hook
    }

    fn serve(&self, mut socket: BufReader<std::net::TcpStream>) -> Option<()> {
        let head = Vec::from_iter(socket.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
        let header = |name: &str| head.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.to_owned()));
        let mut body = vec![0; header("content-length: ")?.parse().ok()?];
        let status = self.status.load(Ordering::SeqCst);
        if body.len() > self.max_bytes.load(Ordering::SeqCst) {
            // As many servers do, it hangs up without reading the body.
            return socket
                .get_mut()
                .write_all(b"HTTP/1.1 413 X\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                .ok();
        }
        socket.read_exact(&mut body).ok()?;
        let status = if self.count() < self.max_posts.load(Ordering::SeqCst) { status } else { 500 };
        let headers = self.headers.lock().unwrap().clone();
        self.posts.lock().unwrap().push((header("idempotency-key: ")?, String::from_utf8(body).unwrap()));
        write!(
            socket.get_mut(),
            "HTTP/1.1 {status} X\r\nLocation: /\r\n{headers}Content-Length: 0\r\nConnection: close\r\n\r\n"
        )
        .ok()
    }

    pub fn count(&self) -> usize {
        self.posts.lock().unwrap().len()
    }

    /// The lines that a receiver would have if it accepted each key once.
    pub fn lines(&self) -> Vec<String> {
        let mut posts = self.posts.lock().unwrap().clone();
        posts.dedup();
        assert!(posts.is_sorted_by(|one, other| one.0 != other.0), "one key came with two bodies");
        posts.iter().flat_map(|(_, body)| body.lines().map(String::from)).collect()
    }

    #[track_caller]
    pub fn wait_for(&self, lines: &[String]) {
        wait_for("the lines", || self.lines().len(), |count| *count >= lines.len());
        assert_eq!(self.lines(), lines);
    }
}
