//! Appending to a service's log, with all that the catalog and the senders must then know.

use hourglass_model::ServiceName;
use hourglass_model::entry::{Content, Entry, Recipients};
use hourglass_model::items::Items;

use crate::catalog::Catalog;
use crate::context::Context;
use crate::senders::Senders;

/// Every method takes the name of a service that exists.
pub(crate) struct ServiceWriter<'a> {
    pub(crate) cx: &'a mut Context,
    pub(crate) catalog: &'a mut Catalog,
    pub(crate) senders: &'a mut Senders,
}

impl ServiceWriter<'_> {
    /// Appends items that a producer or an application's operator gives, and numbers them.
    pub(crate) fn append_items(&mut self, name: &ServiceName, batches: Vec<Items>, recipients: Option<&Recipients>) {
        let log = self.catalog[name].log();
        self.senders.resume_recipients(self.cx, name, recipients);
        for items in batches {
            let run = self.catalog.number_items(self.cx, name, items);
            self.cx.append(log, &Entry { recipients: recipients.cloned(), content: Content::Run(run) });
        }
        self.catalog.note_growth(self.cx, name);
    }

    /// Appends a notice among the items that [`append_items`](Self::append_items) numbers.
    pub(crate) fn append_notice_among_items(&mut self, name: &ServiceName, notice: &Entry) {
        self.catalog.existing_mut(name).skip_sequence_number();
        self.append(name, notice);
    }

    /// Appends a stage's output: a notice, or items that have their numbers already.
    pub(crate) fn append(&mut self, name: &ServiceName, entry: &Entry) {
        self.senders.resume_recipients(self.cx, name, entry.recipients.as_ref());
        self.senders.note_repeat_warning(self.cx, name, entry);
        self.cx.append(self.catalog[name].log(), entry);
        if entry.run().is_some() {
            self.catalog.note_growth(self.cx, name);
        } else {
            self.catalog.note_notice(self.cx, name);
        }
    }

    /// Appends to the input of an operator or a Wasm module.
    pub(crate) fn append_input(&mut self, name: &ServiceName, entry: &Entry) {
        let service = &self.catalog[name];
        let input = service.input().expect("only a service with an input log is a flow's operator");
        // Consumers were promised every notice, so it bypasses an application's operator. A module's notices keep their
        // place among its items, and are passed on when it gets to them.
        if entry.run().is_none() && service.module().is_none() {
            self.append_notice_among_items(name, entry);
        }
        self.cx.append(input, entry);
    }
}
