#include <map>

#include "legere/backend/cpu/free_memory.hpp"
#include "legere/backend/cpu/usable_threads.hpp"
#include "legere/core/file.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

namespace legere::test {
namespace {

using Files = std::map<std::string, std::string>;

/// A file system's root, with the process in `groups` and with `files` under /sys/fs/cgroup.
struct FakeRoot : TemporaryFolder {
  FakeRoot(const std::string& groups, const Files& files) {
    put("proc/self/cgroup", groups);
    put("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 1000 kB");
    for (const auto& [name, text] : files) put("sys/fs/cgroup/" + name, text);
  }
  void put(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((*this / name).parent_path());
    write_file(*this / name, text + "\n");
  }
};

/// On a machine of 64 cores.
int threads_in(const std::string& groups, const Files& files) {
  return cpu::within_cpu_quota(64, FakeRoot(groups, files).path());
}

Index memory_in(const std::string& groups, const Files& files) {
  return cpu::free_memory(FakeRoot(groups, files).path());
}

}  // namespace

TEST_CASE("the thread count keeps within the tightest quota of version 2 control groups") {
  CHECK(threads_in("0::/", {{"cpu.max", "max 100000"}}) == 64);
  CHECK(threads_in("0::/", {{"cpu.max", "250000 100000"}}) == 3);
  CHECK(threads_in("0::/", {{"cpu.max", "10000 100000"}}) == 1);
  CHECK(threads_in("0::/", {{"cpu.max", "9900000 100000"}}) == 64);
  CHECK(threads_in("0::/a/b:c/d", {{"a/cpu.max", "800000 100000"},
                                   {"a/b:c/cpu.max", "200000 50000"},
                                   {"a/b:c/d/cpu.max", "max 100000"}}) == 4);
}

TEST_CASE("the thread count keeps within the quota of version 1 control groups") {
  const auto quota = [](const std::string& folder, const std::string& microseconds) {
    return Files{{folder + "/cpu.cfs_quota_us", microseconds}, {folder + "/cpu.cfs_period_us", "100000"}};
  };
  const std::string groups = "5:cpuset:/other\n3:cpu,cpuacct:/docker/abc\n0::/";
  CHECK(threads_in(groups, quota("cpu/docker/abc", "200000")) == 2);
  CHECK(threads_in(groups, quota("cpu", "200000")) == 2);  // As the container itself sees it.
  CHECK(threads_in(groups, quota("cpu/other", "200000")) == 64);
  CHECK(threads_in(groups, quota("cpu", "-1")) == 64);
  CHECK(cpu::within_cpu_quota(64, TemporaryFolder().path()) == 64);
}

TEST_CASE("free memory keeps within the tightest control group, whose cached files do not count") {
  CHECK(memory_in("0::/", {{"memory.max", "max"}}) == 1'024'000);
  CHECK(memory_in("0::/a/b", {{"a/memory.max", "5000"},
                              {"a/memory.stat", "file 3000\nanon 1000"},
                              {"a/b/memory.max", "9000"}}) == 4000);
  CHECK(memory_in("4:memory:/docker/abc", {{"memory/memory.limit_in_bytes", "5000"},
                                           {"memory/memory.stat", "cache 9\ntotal_rss 2000"}}) == 3000);
}

}  // namespace legere::test
