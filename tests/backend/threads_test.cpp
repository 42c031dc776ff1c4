#include <map>

#include "legere/backend/cpu/usable_threads.hpp"
#include "legere/core/file.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

namespace legere::test {
namespace {

/// On a machine of 64 cores, with these files under /sys/fs/cgroup.
int threads_in(const std::string& groups, const std::map<std::string, std::string>& files) {
  const TemporaryFolder root;
  const auto put = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    write_file(root / name, text + "\n");
  };
  put("proc/self/cgroup", groups);
  for (const auto& [name, text] : files) put("sys/fs/cgroup/" + name, text);
  return cpu::within_cpu_quota(64, root.path());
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
    return std::map<std::string, std::string>{{folder + "/cpu.cfs_quota_us", microseconds},
                                              {folder + "/cpu.cfs_period_us", "100000"}};
  };
  const std::string groups = "5:cpuset:/other\n3:cpu,cpuacct:/docker/abc\n0::/";
  CHECK(threads_in(groups, quota("cpu/docker/abc", "200000")) == 2);
  CHECK(threads_in(groups, quota("cpu", "200000")) == 2);  // As the container itself sees it.
  CHECK(threads_in(groups, quota("cpu/other", "200000")) == 64);
  CHECK(threads_in(groups, quota("cpu", "-1")) == 64);
  CHECK(cpu::within_cpu_quota(64, TemporaryFolder().path()) == 64);
}

}  // namespace legere::test
