#include "nccl/links.h"

#include <utility>

#include "process/recorder.h"
#include "record/clock.h"

namespace commlens::nccl {

using record::Status;
using record::WaitingFor;

Links::Key Links::keyOf(const Link& link) {
  return {&link.run->comm(), link.body.nccl_peer, link.body.channel, link.body.sends};
}

void Links::add(uint64_t id, std::shared_ptr<const Run> run, const abi::ProxyOp& op) {
  const auto peer = static_cast<int32_t>(run->comm().globalRank(op.peer).value_or(-1));
  links_.add(id, {.run = std::move(run),
                  .body = {.peer = peer,
                           .nccl_peer = op.peer,
                           .steps = static_cast<uint32_t>(op.steps),
                           .channel = op.channel,
                           .sends = op.sends != 0}});
}

void Links::begin(uint64_t id) {
  Link* link = links_.find(id);
  if (link == nullptr || link->note) {
    return;
  }
  const auto spare = spare_notes_.extract(keyOf(*link));
  link->note = spare ? spare.mapped() : record::Ticket{};
  link->body.moved_ns = record::nowNs();
  write(*link, Status::kPending);
}

void Links::enterState(uint64_t id, uint8_t step, int state, size_t bytes) {
  Link* link = links_.find(id);
  if (link == nullptr) {
    return;
  }
  Step& entered = link->steps.at(step % kStepsInFlight);
  WaitingFor waiting_for = WaitingFor::kGpu;
  if (state == abi::kSendWaitsForPeer || state == abi::kRecvWaitsForPeer) {
    waiting_for = WaitingFor::kPeer;
  } else if (state == abi::kSendWaitsForNetwork || state == abi::kRecvWaitsForFlush) {
    waiting_for = WaitingFor::kNetwork;
    entered.bytes = bytes;  // in other states NCCL passes the size of some earlier step
  }
  // It repeats a state for as long as it lasts, and only the oldest step says what holds a link up.
  if (std::exchange(entered.waiting_for, waiting_for) != waiting_for &&
      step % kStepsInFlight == link->body.steps_done % kStepsInFlight) {
    write(*link, Status::kPending);
  }
}

void Links::finishStep(uint64_t id, uint8_t step) {
  if (Link* link = links_.find(id)) {
    const Step done = std::exchange(link->steps.at(step % kStepsInFlight), {});
    link->body.bytes += static_cast<int64_t>(done.bytes);
    link->body.moved_ns = record::nowNs();
    ++link->body.steps_done;
    write(*link, Status::kPending);
  }
}

void Links::finish(uint64_t id) {
  if (Link* link = links_.find(id)) {
    write(*link, Status::kOk);
    if (link->note) {
      spare_notes_.emplace(keyOf(*link), *link->note);
    }
    links_.erase(id);
  }
}

void Links::abandon(const Comm& comm) {
  links_.eraseIf([&](Link link) {
    if (&link.run->comm() != &comm) {
      return false;
    }
    write(link, Status::kFailed);
    return true;
  });
  std::erase_if(spare_notes_, [&](const auto& item) { return std::get<0>(item.first) == &comm; });
}

void Links::write(Link& link, Status status) {
  if (link.note) {
    link.body.waiting_for = link.steps.at(link.body.steps_done % kStepsInFlight).waiting_for;
    Recorder::get().writer().annotate(*link.note, link.run->number(), status, link.body);
  }
}

}  // namespace commlens::nccl
