// A line chart as SVG, for a page or a file of its own.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "legere/report/markup.hpp"

namespace legere {

struct Chart {
  struct Point {
    double x = 0;
    double y = 0;
  };

  struct Line {
    std::string name{};  ///< For the legend.
    std::vector<Point> points{};
  };

  std::string title{};
  std::string x_label{};
  std::string y_label{};
  std::vector<Line> lines{};

  std::string svg() const {
    const Axis x = axis(&Point::x, 56, 444);
    const Axis y = axis(&Point::y, 236, 34);
    std::string body = text(230, 20, "middle", title, R"( font-weight="bold" font-size="13")") +
                       text(250, 270, "middle", x_label) +
                       text(-135, 14, "middle", y_label, R"x( transform="rotate(-90)")x");
    for (const double tick : x.ticks) body += text(x.at(tick), 252, "middle", concat(tick));
    for (const double tick : y.ticks) {
      body += concat(R"(<path stroke="#e3e3e3" d="M56 )", y.at(tick), R"(H444"/>)") +
              text(50, y.at(tick) + 4, "end", concat(tick));
    }
    int height = 280;
    for (std::size_t i = 0; i < lines.size(); ++i) {
      const char* colour = colours.at(i % colours.size());
      body += drawn(lines[i], x, y, colour);
      if (lines[i].name.empty()) continue;
      body += concat(R"(<path stroke-width="3" stroke=")", colour, R"(" d="M56 )", height + 4, R"(h18"/>)") +
              text(80, height + 8, "start", lines[i].name);
      height += 16;
    }
    return concat(R"(<svg xmlns="http://www.w3.org/2000/svg" role="img" width="460" viewBox="0 0 460 )",
                  height + 4, R"(" font-family="sans-serif" font-size="11"><title>)", markup::in_html(title),
                  R"(</title><rect width="100%" height="100%" fill="white"/>)", "\n", body, "</svg>\n");
  }

 private:
  /// Okabe and Ito's, which colour-blind readers can tell apart.
  static constexpr std::array colours{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"};

  struct Axis {
    std::vector<double> ticks;
    double first_pixel;
    double last_pixel;

    double at(double value) const {
      const double share = (value - ticks.front()) / (ticks.back() - ticks.front());
      return std::round(10 * std::lerp(first_pixel, last_pixel, share)) / 10;
    }
  };

  /// Ticks at multiples of 1, 2 or 5 times a power of ten, around all the points.
  Axis axis(double Point::* coordinate, double first_pixel, double last_pixel) const {
    double low = std::numeric_limits<double>::infinity();
    double high = -low;
    for (const Line& line : lines) {
      for (const Point& point : line.points) {
        require(std::abs(point.*coordinate) < 1e100, "a chart cannot show the value ", point.*coordinate);
        low = std::min(low, point.*coordinate);
        high = std::max(high, point.*coordinate);
      }
    }
    if (low > high) low = high = 0;
    if (high - low <= 1e-6 * std::max(1e-6, std::abs(high))) high = low + std::max(1.0, std::abs(low) / 10);
    const double rough = (high - low) / 5;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    const double step = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1);
    Axis found{{}, first_pixel, last_pixel};
    for (auto i = std::llround(std::floor(low / step));
         found.ticks.empty() || found.ticks.back() < high - step / 1e6; ++i)
      found.ticks.push_back(i * step);
    return found;
  }

  static std::string text(double x, double y, const char* anchor, const std::string& words,
                          const char* style = "") {
    return concat(R"(<text x=")", x, R"(" y=")", y, R"(" text-anchor=")", anchor, '"', style, ">",
                  markup::in_html(words), "</text>\n");
  }

  static std::string drawn(const Line& line, const Axis& x, const Axis& y, const char* colour) {
    constexpr std::size_t most_dots = 20;
    std::string corners;
    std::string dots;
    for (const Point& point : line.points) {
      corners += concat(x.at(point.x), ",", y.at(point.y), " ");
      if (line.points.size() <= most_dots)
        dots += concat(R"(<circle r="3" cx=")", x.at(point.x), R"(" cy=")", y.at(point.y), R"(" fill=")",
                       colour, R"("/>)");
    }
    return concat(R"(<polyline fill="none" stroke-width="1.8" stroke=")", colour, R"(" points=")", corners,
                  R"("/>)", dots, "\n");
  }
};

}  // namespace legere
