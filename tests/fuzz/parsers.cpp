// Mutates the frames on its standard input, and feeds them to the native hand-off's parsers and to
// all that trusts their results. Built with sanitizers. Prints how many of each kind were accepted.
#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <iterator>
#include <random>

#include "handoff/dispatcher.h"

using namespace tensorferry;

std::vector<char> memory(1024);
const std::vector<Span> regions{{int64_t(memory.data()), 1024}};

bool plans(std::string_view body) {
  const Form form{{8}, 2, {4, 64, {16, 2}}, {2, 32, {16, 2}}};
  static const auto route = std::make_shared<Route>(
      Route({{form, {{0, 8}}}}, {{0, 0, 0, 0, 0, 0, 0, 0}, {0, 1, 0, 1, 0, 512, 0, 512}},
            {Route::Pool{4, 8}}));
  static const auto layers = std::make_shared<std::vector<Layer>>(2, Layer{0, 16, 1});
  Announce announce;
  try {
    announce = std::get<Announce>(read_message(Unpacker(body)));
  } catch (const std::exception&) {
    return false;
  }
  if (!announce.selection || !route->fits(*announce.selection)) return false;
  Expectation expectation(layers, {"", {{{3, 1, 2, 15}, 1, 7}}, ""});
  const auto parts = expectation.claim(0, route, *announce.selection, announce.layer);
  if (!parts) return false;
  // From here on, an exception is a fault.
  Route::Plan plan;
  route->extend(plan, *parts, *announce.selection, expectation.selection);
  require_same_size(Walk(plan.source, regions), Walk(plan.destination, regions));
  return true;
}

bool is_answered(std::string_view body) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) std::abort();
  const uint32_t length = body.size();
  send(ends[0], &length, 4, 0);
  send(ends[0], body.data(), length, 0);
  close(ends[0]);  // So that an answer, however long, fails at its first bytes.
  bool answered = false;
  try {
    serve_reads(ends[1], regions);
  } catch (const std::system_error& error) {
    answered = error.code().value() == EPIPE;
  } catch (const std::invalid_argument&) {
  }
  close(ends[1]);
  return answered;
}

int main(int, char** arguments) {
  const std::string input(std::istreambuf_iterator<char>(std::cin), {});
  std::vector<std::string> seeds;
  for (size_t at = 0; at < input.size(); at += 4 + seeds.back().size())
    seeds.push_back(input.substr(at + 4, uint8_t(input[at])));
  std::mt19937 random(0);
  const std::string extremes[]{"\xd3\x80" + std::string(7, 0),
                               "\xd3\x7f" + std::string(7, -1),
                               "\xdd\xff\xff\xff\xff",
                               "\xc6\xff\xff\xff\xff",
                               "\xff",
                               "\xc0"};
  int planned = 0, answered = 0;
  for (int round = std::stoi(arguments[1]); round--;) {
    std::string body = seeds[random() % seeds.size()];
    for (int changes = 1 + random() % 3; changes-- && !body.empty();) {
      const size_t at = random() % body.size(), kind = random() % 8;
      if (kind < 4) body[at] = kind ? random() % 16 : random();
      if (kind == 4) body.erase(at, 1 + random() % 8);
      if (kind > 4) body.replace(at, 1, extremes[random() % std::size(extremes)]);
    }
    const std::vector<char> exact(body.begin(), body.end());  // So that a read past it is seen.
    planned += plans({exact.data(), exact.size()});
    answered += is_answered(body);
  }
  std::printf("%d %d\n", planned, answered);
}
