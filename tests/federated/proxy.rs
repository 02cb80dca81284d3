//! A TCP relay whose connections a test can cut, silence, slow down or record.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Default)]
struct State {
    /// Where connections go. Until it is set they are closed at once.
    server: Option<SocketAddr>,
    sockets: Vec<TcpStream>,
    accepted: usize,
    passed_bytes: usize,
    /// Connections numbered below this pass nothing on, and do not close either.
    silent_below: usize,
    /// The bytes, in either direction, after which each connection is cut.
    ration: Option<Box<dyn FnMut() -> usize + Send>>,
    time_per_byte: Duration,
    /// If set, the bytes that each direction of each connection has passed.
    recording: Option<BTreeMap<(usize, bool), Vec<u8>>>,
    is_dropped: bool,
}

pub struct Proxy {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub fn to(server: impl Into<Option<SocketAddr>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { server: server.into(), ..State::default() }));
        let proxy = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        thread::spawn(move || {
            let clients = listener.incoming().flatten();
            clients.take_while(|_| !state.lock().is_dropped).for_each(|it| connect(it, &state));
        });
        proxy
    }

    /// Closes every connection, and sends new ones to `server`.
    pub fn redirect(&self, server: impl Into<Option<SocketAddr>>) {
        let mut state = self.state.lock();
        state.server = server.into();
        state.sockets.drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }

    /// Silences the present connections, and with `for_good` all later ones.
    pub fn silence(&self, for_good: bool) {
        let mut state = self.state.lock();
        state.silent_below = if for_good { usize::MAX } else { state.accepted };
    }

    pub fn cut_each_connection_after(&self, bytes: impl FnMut() -> usize + Send + 'static) {
        self.state.lock().ration = Some(Box::new(bytes));
    }

    /// What is yet to pass waits in the kernel's buffers, so its sender takes it for sent.
    pub fn throttle(&self, time_per_byte: Duration) {
        self.state.lock().time_per_byte = time_per_byte;
    }

    /// Waits until this many bytes have passed, in both directions together.
    pub fn await_bytes(&self, bytes: usize) {
        let start = Instant::now();
        while self.state.lock().passed_bytes < bytes {
            assert!(start.elapsed() < Duration::from_secs(120), "{bytes} bytes never passed");
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Starts a new recording, and returns the last.
    pub fn record(&self) -> Vec<u8> {
        self.state
            .lock()
            .recording
            .replace(BTreeMap::new())
            .into_iter()
            .flatten()
            .flat_map(|it| it.1)
            .collect()
    }

    pub fn connections(&self) -> usize {
        self.state.lock().accepted
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.redirect(None);
        self.state.lock().is_dropped = true;
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

fn connect(client: TcpStream, shared: &Arc<Mutex<State>>) {
    let mut state = shared.lock();
    let number = state.accepted;
    state.accepted += 1;
    let Some(Ok(server)) = state.server.map(TcpStream::connect) else { return };
    let ration = Arc::new(Mutex::new(state.ration.as_mut().map_or(usize::MAX, |bytes| bytes())));
    for (from, to, is_request) in [(&client, &server, true), (&server, &client, false)] {
        to.set_nodelay(true).unwrap();
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        let (shared, ration) = (shared.clone(), ration.clone());
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            loop {
                let read = from.read(&mut buffer).unwrap_or(0);
                let delay = shared.lock().time_per_byte * read as u32;
                thread::sleep(delay);
                if number < shared.lock().silent_below {
                    return;
                }
                let allowed = {
                    let mut ration = ration.lock();
                    let allowed = read.min(*ration);
                    *ration -= allowed;
                    allowed
                };
                if let Some(recording) = &mut shared.lock().recording {
                    recording.entry((number, is_request)).or_default().extend(&buffer[..allowed]);
                }
                if to.write_all(&buffer[..allowed]).is_err() || allowed < read || read == 0 {
                    return [from, to].iter().for_each(|it| _ = it.shutdown(Shutdown::Both));
                }
                shared.lock().passed_bytes += read;
            }
        });
    }
    state.sockets.extend([client, server]);
}
