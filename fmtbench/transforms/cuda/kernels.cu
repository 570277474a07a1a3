// The passes of the CPU back end, with the same arithmetic, for images of uint8 with 1 or 3 channels.
// It has no headers, so that NVRTC needs no toolkit, and no shared memory or barriers, so that a
// C++ compiler can build it for tests. `tasks.py` writes the numbers, and defines Kind and Type.

typedef unsigned char u8;

// Gray is held three times over, and stored once.
struct Pixel {
  float r, g, b;
};
__device__ inline Pixel operator+(Pixel p, Pixel q) { return {p.r + q.r, p.g + q.g, p.b + q.b}; }
__device__ inline Pixel operator-(Pixel p, Pixel q) { return {p.r - q.r, p.g - q.g, p.b - q.b}; }
__device__ inline Pixel operator*(float f, Pixel p) { return {f * p.r, f * p.g, f * p.b}; }
__device__ inline Pixel thrice(float value) { return {value, value, value}; }
__device__ inline int within(int value, int low, int high) { return value < low ? low : value > high ? high : value; }
__device__ inline float level(float value) { return floorf(fminf(fmaxf(value, 0.f), 255.f)); }
__device__ inline Pixel levels(Pixel p) { return {level(p.r), level(p.g), level(p.b)}; }
__device__ inline Pixel rounded(Pixel p) { return levels(p + thrice(.5f)); }

template <typename T>
__device__ inline Pixel load(const T* at, int channels) {
  return channels == 1 ? thrice(at[0]) : Pixel{(float)at[0], (float)at[1], (float)at[2]};
}

// One pass over one image. Its own numbers follow the common ones, and are read in order.
struct Task {
  const long long* spaces;
  const double* numbers;
  const u8* source;
  u8* target;
  int kind, pitch, height, width, channels;

  __device__ double number() { return *numbers++; }
  __device__ int whole() { return (int)number(); }
  __device__ Pixel colour() {
    float r = number(), g = number(), b = number();
    return {r, g, b};
  }
  __device__ u8* address() {
    long long place = (long long)number();
    return place < 0 ? nullptr : (u8*)(spaces[place >> SPACE_BITS] + (place & ((1LL << SPACE_BITS) - 1)));
  }
  __device__ Pixel get(int y, int x) const { return load(source + (long long)y * pitch + x * channels, channels); }
  __device__ void set(int at, Pixel p) const {
    u8* to = target + at * channels;
    to[0] = (u8)level(p.r);
    if (channels == 3) to[1] = (u8)level(p.g), to[2] = (u8)level(p.b);
  }
};

#define EACH_PIXEL(t)                                                                            \
  for (int at = blockIdx.y * blockDim.x + threadIdx.x, y, x;                                     \
       y = at / t.width, x = at - y * t.width, y < t.height; at += gridDim.y * blockDim.x)

// Which row or column of the source, or of the resized box, each one of the result is.
struct Axis {
  const int* list;
  int start, step, end;
  double first, length, scale;
  __device__ Axis(Task& t) {
    list = (const int*)t.address(), start = t.whole(), step = t.whole(), end = t.whole();
    first = t.number(), length = t.number(), scale = length / t.number();
  }
  __device__ int operator[](int at) const { return list ? list[at] : start + at * step; }
};

// The pixels along one axis that blend into one place.
struct Taps {
  int first, stop, support;
  float centre, shrink;
  __device__ Taps(const Axis& axis, int place, int reach) : support(reach) {
    double middle = axis.first + (place + .5) * axis.scale, stretch = fmax(axis.scale, 1.);
    int low = (int)axis.first, high = within((int)ceil(axis.first + axis.length), low, axis.end);
    first = within((int)(middle - reach * stretch + .5), low, high);
    stop = within((int)(middle + reach * stretch + .5), low, high);
    centre = middle - first - .5, shrink = 1.f / (float)stretch;
  }
  __device__ float weight(int at) const {
    float x = fabsf(at - first - centre) * shrink, angle = 3.14159265f * x;
    if (x >= support) return 0;
    if (support == 1) return 1 - x;
    if (support == 2) return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : ((2.5f - .5f * x) * x - 4) * x + 2;
    return x > 1e-6f ? 3 * sinf(angle) * sinf(angle / 3) / (angle * angle) : 1;
  }
  __device__ float share() const {
    float total = 0;
    for (int at = first; at < stop; at++) total += weight(at);
    return 1 / total;
  }
};

__device__ void cut(Task& t) {
  Axis rows(t), columns(t);
  int support = t.whole();
  Pixel fill = t.colour();
  EACH_PIXEL(t) {
    int row = rows[y], column = columns[x];
    if (row < 0 || column < 0 || !support) {
      t.set(at, row < 0 || column < 0 ? fill : t.get(row, column));
      continue;
    }
    Taps down(rows, row, support), across(columns, column, support);
    Pixel sum = thrice(0);
    float share = across.share();
    for (int j = down.first; j < down.stop; j++) {
      Pixel line = thrice(0);
      for (int i = across.first; i < across.stop; i++) line = line + across.weight(i) * t.get(j, i);
      // These filters overshoot, and Pillow and torch clip before they go down.
      sum = sum + down.weight(j) * (support > 1 ? rounded(share * line) : share * line);
    }
    t.set(at, rounded(down.share() * sum));
  }
}

__device__ inline float gray(Pixel p, bool pillow) {
  if (pillow) return floorf((p.r * 19595 + p.g * 38470 + p.b * 7471 + 32768) * (1.f / 65536));
  return floorf(p.r * .2989f + p.g * .587f + p.b * .114f);
}

__device__ void sum_gray(Task& t) {
  bool pillow = t.whole();
  unsigned long long sum = 0;
  EACH_PIXEL(t) sum += (int)(t.channels == 3 ? gray(t.get(y, x), pillow) : t.get(y, x).r);
  if (sum) atomicAdd((unsigned long long*)t.target, sum);
}

// Away from black, or from the mean of a sum.
__device__ void blend(Task& t) {
  float factor = t.number();
  bool pillow = t.whole();
  const unsigned long long* sum = (const unsigned long long*)t.address();
  double mean = sum ? (double)*sum / ((double)t.height * t.width) : 0;
  Pixel rest = thrice(pillow ? floor(mean + .5) : mean);
  EACH_PIXEL(t) t.set(at, rest + factor * (t.get(y, x) - rest));
}

__device__ void saturate(Task& t) {
  float factor = t.number();
  bool pillow = t.whole();
  EACH_PIXEL(t) {
    Pixel p = t.get(y, x), rest = thrice(gray(p, pillow));
    t.set(at, rest + factor * (p - rest));
  }
}

__device__ inline float hue_share(float place) {
  place = place >= 6 ? place - 6 : place;
  return fmaxf(fminf(fminf(place, 4 - place), 1.f), 0.f);
}

__device__ void turn_hue(Task& t) {
  float turn = t.number(), steps = truncf(turn * 255);
  bool pillow = t.whole();
  steps += steps < 0 ? 256 : 0;
  EACH_PIXEL(t) {
    Pixel p = t.get(y, x);
    float most = fmaxf(p.r, fmaxf(p.g, p.b)), chroma = most - fminf(p.r, fminf(p.g, p.b));
    float side = p.r == most ? p.g - p.b : p.g == most ? p.b - p.r + 2 * chroma : p.r - p.g + 4 * chroma;
    float hue = side / (6 * fmaxf(chroma, 1e-12f));
    if (pillow) {
      hue = floorf((hue - floorf(hue)) * 255 + 1e-4f) + steps;
      hue = (hue > 255 ? hue - 256 : hue) * (1.f / 255);
      chroma = floorf(chroma * 255 / fmaxf(most, 1.f)) * most * (1.f / 255);
    } else {
      hue += turn;
    }
    float sixths = (hue - floorf(hue)) * 6;
    Pixel shares = {hue_share(sixths + 5), hue_share(sixths + 3), hue_share(sixths + 1)};
    t.set(at, thrice(most) - chroma * shares + thrice(pillow ? .5f : .001f));
  }
}

__device__ void repeat_first_channel(Task& t) {
  int channels = t.whole();
  EACH_PIXEL(t) t.set(at, thrice(t.source[(long long)y * t.pitch + x * channels]));
}

__device__ void count_levels(Task& t) {
  EACH_PIXEL(t) {
    const u8* p = t.source + (long long)y * t.pitch + x * t.channels;
    for (int c = 0; c < t.channels; c++) atomicAdd((unsigned*)t.target + 256 * c + p[c], 1u);
  }
}

// From the counts: a row for each channel, and a column for each level.
__device__ void make_table(Task& t) {
  bool equalizes = t.whole();
  EACH_PIXEL(t) {
    const unsigned* counts = (const unsigned*)t.source + 256 * y;
    int low = 256, high = 0, value = x;
    long long below = 0, total = 0;
    for (int k = 0; k < 256; k++) {
      if (counts[k]) low = low > k ? k : low, high = k;
      total += counts[k], below += k < x ? counts[k] : 0;
    }
    long long step = (total - counts[high]) / 255;
    if (equalizes && step) value = (int)((below + step / 2) / step);
    if (!equalizes && high > low) value = (int)((x - low) * (255. / (high - low)));
    t.target[at] = within(value, 0, 255);
  }
}

__device__ void look_up(Task& t) {
  const u8* table = t.address();
  int apart = t.whole();
  EACH_PIXEL(t) {
    const u8* p = t.source + (long long)y * t.pitch + x * t.channels;
    for (int c = 0; c < t.channels; c++) t.target[at * t.channels + c] = table[apart * c + p[c]];
  }
}

__device__ void sharpen(Task& t) {
  float factor = t.number();
  EACH_PIXEL(t) {
    Pixel own = t.get(y, x), sum = 4 * own;
    if (y && x && y < t.height - 1 && x < t.width - 1) {
      for (int k = 0; k < 9; k++) sum = sum + t.get(y + k / 3 - 1, x + k % 3 - 1);
      Pixel smooth = rounded((1.f / 13) * sum);
      own = smooth + factor * (own - smooth);
    }
    t.set(at, own);
  }
}

__device__ inline int reflected(int at, int length) {
  if (at >= 0 && at < length) return at;
  at = (at < 0 ? -at : at) % (length > 1 ? 2 * length - 2 : 1);
  return at < length ? at : 2 * length - 2 - at;
}

// Down into 16 bits for each value, and then across from those.
__device__ void blur(Task& t, bool down) {
  int radius = t.whole(), shown = 0;
  float sigma = t.number(), spread = -.5f / (sigma * sigma), total = 1;
  for (int k = 1; k <= radius; k++) {
    float weight = expf(spread * k * k);
    total += 2 * weight, shown = weight > 1e-5f ? k : shown;
  }
  EACH_PIXEL(t) {
    Pixel sum = thrice(0);
    const unsigned short* line = (const unsigned short*)t.source + (at - x) * t.channels;
    for (int k = -shown; k <= shown; k++) {
      Pixel p = down ? t.get(reflected(y + k, t.height), x) : load(line + reflected(x + k, t.width) * t.channels, t.channels);
      sum = sum + (k ? expf(spread * k * k) : 1) * p;
    }
    if (down) {
      unsigned short* to = (unsigned short*)t.target + at * t.channels;
      sum = (256 / total) * sum + thrice(.5f);
      to[0] = (unsigned short)sum.r;
      if (t.channels == 3) to[1] = (unsigned short)sum.g, to[2] = (unsigned short)sum.b;
    } else {
      t.set(at, rounded((1 / (256 * total)) * sum));
    }
  }
}

__device__ inline long long fixed(double value) { return (long long)floor(value * 65536 + .5); }

// Pillow steps in fixed point, and torch rounds a half to the even pixel.
__device__ void warp_nearest(Task& t) {
  double m[6];
  for (int k = 0; k < 6; k++) m[k] = t.number();
  Pixel fill = t.colour();
  bool pillow = t.whole();
  double x0 = m[2] + (m[0] + m[1]) / 2, y0 = m[5] + (m[3] + m[4]) / 2;
  EACH_PIXEL(t) {
    double u = x0 + y * m[1] + x * m[0], v = y0 + y * m[4] + x * m[3];
    if (pillow && (m[1] != 0 || m[3] != 0)) {
      u = (fixed(x0) + y * fixed(m[1]) + x * fixed(m[0])) >> 16;
      v = (fixed(y0) + y * fixed(m[4]) + x * fixed(m[3])) >> 16;
    } else {
      u = pillow ? floor(u) : rint(u - .5), v = pillow ? floor(v) : rint(v - .5);
    }
    t.set(at, u >= 0 && u < t.width && v >= 0 && v < t.height ? t.get((int)v, (int)u) : fill);
  }
}

// Of the pixel `k` places after the one that a point is `d` past.
__device__ inline float warp_weight(int k, float d, bool cubic) {
  if (!cubic) return k ? d : 1 - d;
  if (k < 1) return k ? ((2 - d) * d - 1) * d : (d - 2) * d * d + 1;
  return k == 1 ? ((1 - d) * d + 1) * d : (d - 1) * d * d;
}

// Pillow's edge is sharp. torch's blends with black, and if it fades, then with the fill.
__device__ void warp_smooth(Task& t) {
  double m[6];
  for (int k = 0; k < 6; k++) m[k] = t.number();
  Pixel fill = t.colour();
  int pillow = t.whole(), cubic = t.whole(), fades = t.whole();
  double reach = pillow ? 0 : .5;
  EACH_PIXEL(t) {
    double u = m[0] * (x + .5) + m[1] * (y + .5) + m[2], v = m[3] * (x + .5) + m[4] * (y + .5) + m[5];
    if (!(u >= -reach && u < t.width + reach && v >= -reach && v < t.height + reach)) {
      t.set(at, fill);
      continue;
    }
    int left = (int)(u + 1.5) - 2, top = (int)(v + 1.5) - 2;
    float across = u - .5 - left, down = v - .5 - top;
    Pixel sum = thrice(0);
    for (int j = -cubic; j < 2 + cubic; j++) {
      Pixel line = thrice(0);
      for (int i = -cubic; i < 2 + cubic; i++) {
        int row = within(top + j, 0, t.height - 1), column = within(left + i, 0, t.width - 1);
        if (pillow || (row == top + j && column == left + i)) line = line + warp_weight(i, across, cubic) * t.get(row, column);
      }
      sum = sum + warp_weight(j, down, cubic) * line;
    }
    float covered = fades ? fmin(fmin(u + .5, t.width + .5 - u), 1.) * fmin(fmin(v + .5, t.height + .5 - v), 1.) : 1;
    t.set(at, (covered < 1 ? fill + covered * (sum - fill) : sum) + thrice(pillow ? 0 : .5f));
  }
}

// Both round to the nearest, and a tie to the even one.
__device__ inline unsigned short in_16_bits(float value, int type) {
  union {
    float value;
    unsigned bits;
  } as = {value};
  if (value != value) return 0x7fff;
  if (type == BFLOAT16) return (as.bits + 0x7fff + (as.bits >> 16 & 1)) >> 16;
  unsigned sign = as.bits >> 16 & 0x8000, bits = as.bits & 0x7fffffff;
  if (fabsf(value) >= 65520) return sign | 0x7c00;
  if (fabsf(value) < 1.f / 16384) return sign | (unsigned)rintf(fabsf(value) * 16777216);
  return sign | (((bits + 0xfff + (bits >> 13 & 1)) >> 13) - (112 << 10));
}

// A target of any type and layout. Its steps are in values.
struct Output {
  int type, plane, row, column;
  __device__ Output(Task& t) { type = t.whole(), plane = t.whole(), row = t.whole(), column = t.whole(); }
  __device__ void put(const Task& t, int c, int y, int x, float value) const {
    int at = c * plane + y * row + x * column;
    if (type == FLOAT32) ((float*)t.target)[at] = value;
    else if (type == UINT8) t.target[at] = (u8)(int)value;
    else ((unsigned short*)t.target)[at] = in_16_bits(value, type);
  }
};

// Its source is floats, whose steps are 0 where they repeat.
__device__ void erase(Task& t) {
  Output out(t);
  int plane = t.whole(), row = t.whole(), column = t.whole();
  EACH_PIXEL(t) {
    for (int c = 0; c < t.channels; c++) out.put(t, c, y, x, ((const float*)t.source)[c * plane + y * row + x * column]);
  }
}

__device__ void finish(Task& t) {
  Output out(t);
  Pixel factor = t.colour(), offset = t.colour();
  bool divides = t.whole();
  EACH_PIXEL(t) {
    Pixel p = t.get(y, x);
    p = divides ? Pixel{p.r / factor.r, p.g / factor.g, p.b / factor.b}
                : Pixel{p.r * factor.r + offset.r, p.g * factor.g + offset.g, p.b * factor.b + offset.b};
    out.put(t, 0, y, x, p.r);
    if (t.channels == 3) out.put(t, 1, y, x, p.g), out.put(t, 2, y, x, p.b);
  }
}

// One round: a task for each x of the grid, whose pixels the threads along y share out.
extern "C" __global__ void __launch_bounds__(THREADS) run(const long long* spaces, const double* numbers, const int* starts) {
  Task t;
  t.spaces = spaces, t.numbers = numbers + starts[blockIdx.x];
  t.kind = t.whole(), t.source = t.address(), t.pitch = t.whole(), t.target = t.address();
  t.height = t.whole(), t.width = t.whole(), t.channels = t.whole();
  switch (t.kind) {
    case CUT: return cut(t);
    case SUM_GRAY: return sum_gray(t);
    case BLEND: return blend(t);
    case SATURATE: return saturate(t);
    case TURN_HUE: return turn_hue(t);
    case REPEAT_FIRST_CHANNEL: return repeat_first_channel(t);
    case COUNT_LEVELS: return count_levels(t);
    case MAKE_TABLE: return make_table(t);
    case LOOK_UP: return look_up(t);
    case SHARPEN: return sharpen(t);
    case BLUR_DOWN: return blur(t, true);
    case BLUR_ACROSS: return blur(t, false);
    case WARP_NEAREST: return warp_nearest(t);
    case WARP_SMOOTH: return warp_smooth(t);
    case ERASE: return erase(t);
    case FINISH: return finish(t);
  }
}
