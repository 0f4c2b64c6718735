//! Which circuits may read a service: those that its `allow` lists, unless an exported view hides its topic.

use hourglass_model::{ServiceName, TopicFilter};

use super::{Event, Service, ServiceLayer, ServiceRole};
use crate::flow::{FlowSpec, Refusal};

impl ServiceLayer {
    pub(super) fn may_read(&self, service: &Service, spec: &FlowSpec) -> bool {
        service.is_stage_of(spec.id.circuit)
            || (!service.record.waypoint
                && (spec.sink == self.me || !self.rejected.owns(service.record.log))
                && service.offer().allows(&spec.owner.manager, &self.me)
                && (spec.owner.manager == self.me || !self.is_hidden(service)))
    }

    /// The first position that the flow may read.
    pub(super) fn first_allowed(&self, spec: &FlowSpec) -> u64 {
        let former = self.services[&spec.source.service].record.former_allow.as_ref();
        let manager = &spec.owner.manager;
        former.filter(|former| *manager != self.me && !former.allowed.contains(manager)).map_or(0, |it| it.until)
    }

    /// Whether it has, or holds items of, a topic that is hidden under an exported view.
    pub fn is_hidden(&self, service: &Service) -> bool {
        let descriptions = service.former_descriptions().chain([&service.offer().description]);
        service.offer().role != ServiceRole::Store
            && descriptions
                .flat_map(|it| &it.topics)
                .any(|topic| self.hidden.iter().any(|filter| filter.matches(topic)))
    }

    /// From now on only this provider's own circuits read its producers of these topics.
    pub fn hide(&mut self, topics: Vec<TopicFilter>) {
        if std::mem::replace(&mut self.hidden, topics) != self.hidden {
            for name in Vec::from_iter(self.services.keys().cloned()) {
                self.enforce_allow(&name);
                self.events.push_back(Event::ServiceChanged(name));
            }
        }
    }

    /// Cuts off the circuits that the service no longer allows.
    pub(super) fn enforce_allow(&mut self, name: &ServiceName) {
        for flow in self.feeds_of(name) {
            if let (Some(service), Some(feed)) = (self.services.get(name), self.feeds.get(&flow))
                && !self.may_read(service, &feed.spec)
            {
                self.refuse_tap(flow, Refusal::NotAllowed);
                self.remove_feed(flow);
            }
        }
    }
}
