//! Handing each call to the code that serves its method.

use std::collections::HashMap;
use std::sync::Arc;

use hibernal_guest::frame::{Header, Kind};
use prost::Message;

use crate::call::Call;
use crate::commands::Commands;
use crate::container::Container;
use crate::failure::{Code, Result, out_of_processes};
use crate::node::Mouth;
use crate::sync::Monitor;
use crate::threads::Threads;
use crate::{files, ports};

pub struct Service {
    pub container: Container,
    pub commands: Commands,
    pub threads: Threads,
    pub mouth: &'static Mouth,
    calls: Monitor<HashMap<u32, Arc<Call>>>,
}

impl Service {
    pub fn new(container: Container, mouth: &'static Mouth) -> Self {
        Self {
            container,
            mouth,
            commands: Commands::default(),
            threads: Threads::default(),
            calls: Monitor::default(),
        }
    }

    pub fn hear(&'static self, header: Header, payload: Vec<u8>) {
        if header.kind != Kind::Open {
            let call = self.calls.lock().get(&header.call).cloned();
            return call.map_or((), |call| call.hear(header.kind, payload));
        }
        let call = Arc::new(Call::new(self.mouth, header.call));
        self.calls.lock().insert(header.call, call.clone());
        // It never waits, and is what ends a command that has used up the processes.
        if payload.starts_with(b"Signal\0") {
            return self.finish(header.call, &call, self.serve(&call, &payload));
        }
        let served = call.clone();
        let started =
            self.threads.run(move || self.finish(header.call, &served, self.serve(&served, &payload)));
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
                $serve(self, call, Message::decode(request).map_err(std::io::Error::from)?)?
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
            b"Exec" => answer!(crate::commands::exec),
            b"Attach" => answer!(crate::commands::attach),
            b"SendInput" => stream!(crate::commands::send_input),
            b"Signal" => answer!(crate::commands::signal),
            b"Resize" => answer!(crate::commands::resize),
            b"ListProcesses" => stream!(crate::commands::list),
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
