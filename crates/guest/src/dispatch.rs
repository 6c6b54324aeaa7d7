//! Handing each call to the code that serves its method.

use std::collections::HashMap;
use std::sync::Arc;

use hibernal_guest::call::Call;
use hibernal_guest::container::Container;
use hibernal_guest::failure::{Code, Result, out_of_processes};
use hibernal_guest::frame::{Header, Kind};
use hibernal_guest::service::Service;
use hibernal_guest::sync::Monitor;
use hibernal_guest::{commands, files, ports};
use prost::Message;

use crate::node::Mouth;

pub struct Dispatcher {
    pub service: &'static Service,
    mouth: &'static Mouth,
    calls: Monitor<HashMap<u32, Arc<Call>>>,
}

impl Dispatcher {
    pub fn new(container: Container, mouth: &'static Mouth) -> Self {
        let on_busy = |is_busy| mouth.report(|speech| speech.report.is_busy = is_busy);
        Self { service: Service::start(container, on_busy), mouth, calls: Monitor::default() }
    }

    pub fn hear(&'static self, header: Header, payload: Vec<u8>) {
        if header.kind != Kind::Open {
            let call = self.calls.lock().get(&header.call).cloned();
            return call.map_or((), |call| call.hear(header.kind, payload));
        }
        let session = self.mouth.session();
        let call = Arc::new(Call::new(move |frames| self.mouth.send(session, header.call, frames)));
        self.calls.lock().insert(header.call, call.clone());
        // It never waits, and is what ends a command that has used up the processes.
        if payload.starts_with(b"Signal\0") {
            return self.finish(header.call, &call, self.serve(&call, &payload));
        }
        let served = call.clone();
        let started = self
            .service
            .threads
            .run(move || self.finish(header.call, &served, self.serve(&served, &payload)));
        if started.is_err() {
            self.finish(header.call, &call, Err(out_of_processes()));
        }
    }

    pub fn cancel_all(&self) {
        let calls = std::mem::take(&mut *self.calls.lock());
        calls.values().for_each(|call| call.cancel());
    }

    fn finish(&self, number: u32, call: &Arc<Call>, outcome: Result<Option<Vec<u8>>>) {
        call.finish(outcome);
        // Another node may have given the number to another call.
        self.calls.lock().retain(|other, it| *other != number || !Arc::ptr_eq(it, call));
    }

    /// The last reply, if it is not sent yet.
    fn serve(&'static self, call: &Arc<Call>, opening: &[u8]) -> Result<Option<Vec<u8>>> {
        let name_length = opening.iter().position(|byte| *byte == 0).unwrap_or_default();
        let (method, request) = (&opening[..name_length], opening.get(name_length + 1..).unwrap_or_default());
        macro_rules! serve {
            ($serve:path) => {
                $serve(self.service, call, Message::decode(request).map_err(std::io::Error::from)?)?
            };
        }
        macro_rules! answer {
            ($serve:path) => {
                Some(call.afford(&serve!($serve))?)
            };
        }
        macro_rules! stream {
            ($serve:path) => {{
                let () = serve!($serve);
                None
            }};
        }
        Ok(match method {
            b"Exec" => answer!(commands::exec),
            b"Attach" => answer!(commands::attach),
            b"SendInput" => stream!(commands::send_input),
            b"Signal" => answer!(commands::signal),
            b"Resize" => answer!(commands::resize),
            b"ListProcesses" => stream!(commands::list),
            b"ReadFile" => stream!(files::read),
            b"WriteFile" => answer!(files::write),
            b"StatFile" => answer!(files::stat),
            b"ListFiles" => stream!(files::list),
            b"MakeDirectory" => answer!(files::make_directory),
            b"MoveFile" => answer!(files::rename),
            b"RemoveFile" => answer!(files::remove),
            b"WatchFiles" => stream!(files::watch),
            b"ReadArchive" => stream!(files::read_archive),
            b"WriteArchive" => answer!(files::write_archive),
            b"ForwardPort" => stream!(ports::forward),
            _ => return Err(Code::Unimplemented.because("this actor's guest is older than that call")),
        })
    }
}
