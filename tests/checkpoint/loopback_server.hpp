// An HTTP server on loopback that answers one request per connection, and can misbehave on purpose.
#pragma once

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "legere/core/error.hpp"

namespace legere::test {

struct Request {
  std::string method{};
  std::string path{};
  std::map<std::string, std::string> headers{};
};

struct Reply {
  int status = 200;  ///< 0 closes the connection without a word.
  std::map<std::string, std::string> headers{};
  std::string body{};
  std::size_t drop_after = std::string::npos;  ///< Bytes of the body.
  bool stall = false;                          ///< Say nothing until the client hangs up.
};

class LoopbackServer {
 public:
  using Handler = std::function<Reply(const Request&)>;

  /// `address` is one of 127.0.0.0/8; a second one stands for another host.
  explicit LoopbackServer(Handler handler, const std::string& address = "127.0.0.1")
      : handler_(std::move(handler)), listener_(socket(AF_INET, SOCK_STREAM, 0)) {
    sockaddr_in place{};
    place.sin_family = AF_INET;
    place.sin_addr.s_addr = inet_addr(address.c_str());
    auto* generic = reinterpret_cast<sockaddr*>(&place);
    socklen_t size = sizeof(place);
    require(bind(listener_, generic, size) == 0 && listen(listener_, 16) == 0 &&
                getsockname(listener_, generic, &size) == 0,
            "cannot listen on ", address);
    url_ = concat("http://", address, ":", ntohs(place.sin_port));
    thread_ = std::thread([this] {
      for (int connection = 0; (connection = accept(listener_, nullptr, nullptr)) >= 0; close(connection)) {
        serve(connection);
      }
    });
  }
  LoopbackServer(const LoopbackServer&) = delete;
  LoopbackServer& operator=(const LoopbackServer&) = delete;
  ~LoopbackServer() {
    shutdown(listener_, SHUT_RDWR);
    thread_.join();
    close(listener_);
  }

  const std::string& url() const { return url_; }

  /// Those since the last call.
  std::vector<Request> take_requests() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(requests_, {});
  }

 private:
  static Request parse(const std::string& text) {
    std::istringstream lines(text);
    Request request;
    std::string line;
    std::getline(lines >> request.method >> request.path, line);
    while (std::getline(lines, line) && line != "\r") {
      const std::size_t colon = line.find(": ");
      request.headers[line.substr(0, colon)] = line.substr(colon + 2, line.size() - colon - 3);
    }
    return request;
  }

  Reply answer(const Request& request) {
    const std::scoped_lock lock(mutex_);
    requests_.push_back(request);
    return handler_(request);
  }

  void serve(int connection) {
    std::string text;
    std::array<char, 4096> block{};
    while (!text.contains("\r\n\r\n")) {
      const ssize_t count = recv(connection, block.data(), block.size(), 0);
      if (count <= 0) return;
      text.append(block.data(), static_cast<std::size_t>(count));
    }
    const Request request = parse(text);
    const Reply reply = answer(request);
    if (reply.stall) recv(connection, block.data(), block.size(), 0);
    if (reply.stall || reply.status == 0) return;
    text = concat("HTTP/1.1 ", reply.status, " \r\nConnection: close\r\nContent-Length: ", reply.body.size(),
                  "\r\n");
    for (const auto& [name, value] : reply.headers) text += concat(name, ": ", value, "\r\n");
    text += "\r\n";
    if (request.method != "HEAD") text += reply.body.substr(0, reply.drop_after);
    send(connection, text.data(), text.size(), MSG_NOSIGNAL);
  }

  Handler handler_;
  int listener_;
  std::string url_;
  std::mutex mutex_;
  std::vector<Request> requests_;
  std::thread thread_;
};

}  // namespace legere::test
