//! Draws the producers, the operators, and circuits over them.

use crate::Draft;

/// Low enough for the slowest link to drain everything in the time that there is.
const BYTES_A_PRODUCER: u64 = 150_000;

struct Producer {
    endpoint: String,
    topic: &'static str,
    /// The producer exists from the start and allows everyone, so a circuit that is opened then need not wait for it.
    is_early: bool,
    is_restricted: bool,
}

impl Draft {
    pub fn applications(&mut self, always_wait: bool) {
        let producers = Vec::from_iter((0..self.random.usize(1..=4)).map(|index| self.producer(index)));
        let operators = self.random.usize(..=2);
        for index in 0..operators {
            let lines = [
                format!("provider = '{}'", self.any_provider()),
                format!("topic = 'operator-{index}'"),
                self.maybe(30, "where", &["value < 70"]),
            ];
            self.table("operator", &lines);
        }
        for index in 0..self.random.usize(1..=5) {
            self.circuit(index, &producers, operators, always_wait);
        }
        // A query waits until each of its inputs has a producer that it may read.
        let open_to_all = producers.iter().filter(|producer| !producer.is_restricted);
        self.queries(&Vec::from_iter(open_to_all.map(|producer| producer.topic)));
    }

    fn producer(&mut self, index: usize) -> Producer {
        let first_host = if self.has_full_relays { self.cores } else { 0 };
        let provider = self.providers[self.random.usize(first_host..self.providers.len())].clone();
        let topic = self.pick(&["ward/a", "ward/b"]);
        let every = self.pick(if self.is_dense { &[250, 500, 1000, 1000, 4000] } else { &[100, 250, 250, 1000, 4000] });
        let bytes = BYTES_A_PRODUCER * every / self.duration;
        let size = self.pick(&[60, 60, 300, 20_000]).min(bytes);
        let batch = self.pick(&[1, 1, 3, if self.is_dense { 1 } else { 40 }]).min(bytes / size);
        let from = if self.chance(25) { self.any_time() } else { 0 };
        let until = if self.chance(30) { self.random.u64(from + 1..=self.duration) } else { self.duration };
        let mut pause = [0; 2].map(|_| self.random.u64(from + 1..=until));
        pause.sort_unstable();
        let is_paused = pause[0] < pause[1] && self.chance(25);
        [from, until].into_iter().chain(pause.into_iter().filter(|_| is_paused)).for_each(|time| self.note_event(time));
        let is_restricted = self.chance(12);
        let mut allowed = Vec::from_iter(self.providers.clone().into_iter().filter(|_| self.chance(60)));
        allowed.push(provider.clone());
        let lines = [
            if is_paused { format!("pause = ['{}ms', '{}ms']", pause[0], pause[1]) } else { String::new() },
            if is_restricted { format!("allow = {allowed:?}") } else { String::new() },
            self.device_clocks(),
            format!(
                "provider = '{provider}'\nname = 'sensor-{index}'\ntopic = '{topic}'\npredicates = {{ bed = {index} }}"
            ),
            format!("every = '{every}ms'\nbatch = {batch}\nsize = '{size}B'\nfrom = '{from}ms'\nuntil = '{until}ms'"),
        ];
        self.table("producer", &lines);
        Producer {
            endpoint: format!("{provider}/sensor-{index}"),
            topic,
            is_early: from == 0 && !is_restricted,
            is_restricted,
        }
    }

    fn circuit(&mut self, number: usize, producers: &[Producer], operators: usize, always_wait: bool) {
        let at = if self.chance(if self.is_dense { 60 } else { 35 }) { self.any_time() } else { 0 };
        let index = self.random.usize(..producers.len());
        let Producer { endpoint, topic, is_early, .. } = &producers[index];
        let wait = if *is_early && !always_wait && at == 0 && self.chance(50) { "" } else { r#" wait="true""# };
        self.movable.clear();
        let mut unused = Vec::from_iter(0..operators);
        let mut input = match self.random.u8(..10) {
            0 | 1 => format!(r#"<producer endpoint="{endpoint}"{wait}/>"#),
            2 => format!(r#"<producer topic="ward/+"{wait}><predicate where="bed &gt;= {index}"/></producer>"#),
            3 => format!(r#"<producer topic="{topic}" match="one"{wait}/>"#),
            4 | 5 => format!(r#"<producer topic="{topic}"{wait}/>"#),
            6 if let Some(other) = producers.iter().find(|other| other.topic != *topic) => {
                let branch = self.wrap(format!(r#"<producer topic="{}" wait="true"/>"#, other.topic), &mut unused);
                format!(r#"{branch}<producer topic="{topic}"{wait}/>"#)
            }
            _ => format!(r#"<producer topic="ward/#"{wait}/>"#),
        };
        for _ in 0..self.pick(&[0, 0, 1, 1, 2, 3]) + usize::from(self.has_moves) {
            input = self.wrap(input, &mut unused);
        }
        let is_range = at > 0 && self.chance(25);
        let attributes = [
            self.maybe(40, "priority", &["alert", "bulk"]),
            self.maybe(40, "notify", &["true"]),
            self.maybe(if is_range { 100 } else { 25 }, "from", &["start"]),
            self.maybe(if is_range { 100 } else { 0 }, "until", &["now"]),
            self.maybe(30, "lease", &["3s", "60s", "forever"]),
            self.maybe(5, "delivery", &["best-effort"]),
        ];
        let attributes = String::from_iter(attributes.iter().filter(|it| !it.is_empty()).map(|it| format!(" {it}")));
        let hcdl = format!("<circuit{}><consumer>{input}</consumer></circuit>", attributes.replace(" = ", "="));
        // Identical circuits share what they can.
        for twin in 0..if self.has_moves { self.pick(&[1, 1, 2, 3]) } else { 1 } {
            let (provider, name) = (self.any_provider(), format!("circuit-{number}-{twin}"));
            let at = if twin > 0 && wait.contains("true") && self.chance(30) { self.any_time() } else { at };
            let line = format!("provider = '{provider}'\nname = '{name}'\nat = '{at}ms'\nhcdl = '''{hcdl}'''");
            // A short lease would lapse, and a store does not wait for a consumer that has yet to read anything.
            let above_store = input.split_once(r#"<store topic="kept" retain="1s""#).map(|(above, _)| above);
            let ends_in_store = above_store.is_some_and(|it| !it.contains("<operator") && !it.contains("<wasm"));
            let must_read = hcdl.contains("lease='3s'") || ends_in_store;
            let pause = if must_read { String::new() } else { self.consumer_pause(at) };
            self.note_event(at);
            self.table("circuit", &[line, pause]);
            self.moves(&provider, &name, at);
            self.consumers.push(provider);
        }
    }

    /// Unread lines are on their provider's disk alone, where a fault can reach them.
    pub fn consumer_pause(&mut self, opened: u64) -> String {
        let stops = self.pauses.u64(opened..self.duration);
        let resumes = self.pauses.u64(stops + 1..=self.duration);
        if self.pauses.u8(..100) < 25 { format!("pause = ['{stops}ms', '{resumes}ms']") } else { String::new() }
    }

    fn wrap(&mut self, input: String, operators: &mut Vec<usize>) -> String {
        if self.has_moves && self.chance(45) {
            return self.wrap_in_module(input);
        }
        let at = if self.chance(40) { format!(r#" at="{}""#, self.any_provider()) } else { String::new() };
        match self.random.u8(..7) {
            0..3 if let Some(index) = operators.pop() => {
                format!(r#"<operator topic="operator-{index}">{input}</operator>"#)
            }
            // Everything that a store keeps counts as owed, so with a small buffer its retention must be short.
            0 | 3 if self.text.contains("buffer_limit") => {
                format!(r#"<store topic="kept" retain="1s"{at}>{input}</store>"#)
            }
            0 | 3 => format!(r#"<store topic="kept"{at}>{input}</store>"#),
            4 => {
                let limit = self.pick(&["", r#" limit="32KiB""#, r#" limit="32KiB" when-full="drop-oldest""#]);
                format!("<buffer{limit}{at}>{input}</buffer>")
            }
            _ => {
                let (least, id) = (self.pick(&[10, 50, 90]), self.movable_id());
                format!(r#"<filter where="value &gt;= {least}"{id}{at}>{input}</filter>"#)
            }
        }
    }
}
