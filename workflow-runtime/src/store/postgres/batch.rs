//! Writes as the columns that a commit sends.

use super::*;

/// Writes that only add to one run's record.
pub(super) struct Appends<'a> {
    lease: [i64; 2],
    numbers: Vec<i64>,
    entries: Vec<&'a [u8]>,
}

impl<'a> Appends<'a> {
    pub fn of(writes: &'a [Write]) -> Option<Self> {
        let (mut only, mut numbers, mut entries) = (None, Vec::new(), Vec::new());
        for write in writes {
            let Write::Change(lease, changes) = write else { return None };
            if *only.get_or_insert(lease) != lease {
                return None;
            }
            for change in changes {
                let Change::Append(number, entry) = change else { return None };
                numbers.push(signed(*number));
                entries.push(&entry[..]);
            }
        }
        let lease = only.filter(|_| !entries.is_empty())?;
        Some(Self { lease: [lease.run, lease.epoch].map(signed), numbers, entries })
    }

    pub fn columns(&self) -> [Parameter<'_>; 4] {
        [
            (&self.lease[0], Type::INT8),
            (&self.lease[1], Type::INT8),
            (&self.numbers, Type::INT8_ARRAY),
            (&self.entries, Type::BYTEA_ARRAY),
        ]
    }
}

/// Any writes, as the operations that `workflow.commit` takes.
#[derive(Default)]
pub(super) struct Batch<'a> {
    kinds: Vec<&'static str>,
    runs: Vec<i64>,
    numbers: Vec<i64>,
    texts: [Vec<Option<&'a str>>; 3],
    data: Vec<Option<&'a [u8]>>,
}

impl<'a> Batch<'a> {
    pub fn of(writes: &'a [Write]) -> Self {
        let mut batch = Self::default();
        for write in writes {
            match write {
                Write::Create { runtime, workflow, id, .. } => {
                    let names: Vec<_> =
                        [runtime, workflow].into_iter().chain(id).map(String::as_str).collect();
                    batch.push("create", [0, 0], &names, None);
                }
                Write::Claim(lease, changes) => {
                    batch.push("expect", [0, Change::first_entry(changes)], &[], None);
                    batch.on("claim", lease);
                }
                Write::Change(lease, _) => batch.on("change", lease),
                Write::Halt(lease, Halt::Drain) => batch.on("drain", lease),
                Write::Halt(lease, Halt::Stop) => batch.on("stop", lease),
                Write::Decide { run, id, decision } => {
                    batch.push("decide", [*run, *id], &[decision], None)
                }
                Write::Leave { run, name, bytes } => {
                    batch.push("leave", [*run, 0], &[name], Some(bytes))
                }
                Write::Delete(lease) => batch.on("delete", lease),
            }
            if let Write::Create { changes, .. }
            | Write::Claim(_, changes)
            | Write::Change(_, changes) = write
            {
                changes.iter().for_each(|change| batch.change(change));
            }
            if matches!(write, Write::Create { .. } | Write::Claim(..)) {
                batch.push("taken", [0, 0], &[], None);
            }
        }
        batch
    }

    pub fn columns(&self) -> [Parameter<'_>; 7] {
        [
            (&self.kinds, Type::TEXT_ARRAY),
            (&self.runs, Type::INT8_ARRAY),
            (&self.numbers, Type::INT8_ARRAY),
            (&self.texts[0], Type::TEXT_ARRAY),
            (&self.texts[1], Type::TEXT_ARRAY),
            (&self.texts[2], Type::TEXT_ARRAY),
            (&self.data, Type::BYTEA_ARRAY),
        ]
    }

    fn change(&mut self, change: &'a Change) {
        match change {
            Change::Append(number, entry) => self.push("append", [0, *number], &[], Some(entry)),
            Change::Put(name, bytes) => self.push("put", [0, 0], &[name], Some(bytes)),
            Change::Ask { id, key, body } => self.push("ask", [0, *id], &[key, body], None),
            Change::Close(id) => self.push("close", [0, *id], &[], None),
            Change::State(state, details) => {
                self.push("state", [0, 0], &[state.as_str(), details], None)
            }
        }
    }

    fn on(&mut self, kind: &'static str, lease: &Lease) {
        self.push(kind, [lease.run, lease.epoch], &[], None);
    }

    fn push(
        &mut self,
        kind: &'static str,
        [run, number]: [u64; 2],
        texts: &[&'a str],
        bytes: Option<&'a [u8]>,
    ) {
        self.kinds.push(kind);
        self.runs.push(signed(run));
        self.numbers.push(signed(number));
        for (index, column) in self.texts.iter_mut().enumerate() {
            column.push(texts.get(index).copied());
        }
        self.data.push(bytes);
    }
}
