#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <new>
#include <utility>

namespace spmd {

// A vector that holds its first N elements inline, so that a rule call of ordinary size never
// allocates. Sizes are `int`, as are the dims and axes that index it.
template <class T, int N>
class SmallVector {
 public:
  using value_type = T;

  SmallVector() {}
  SmallVector(std::initializer_list<T> items) { append(items); }
  SmallVector(int count, const T& value) { resize(count, value); }
  template <std::forward_iterator It>
  SmallVector(It first, It last) {
    Append(first, last);
  }
  SmallVector(const SmallVector& other) { Copy(other); }
  SmallVector(SmallVector&& other) noexcept { Steal(other); }
  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) {
      clear();
      Copy(other);
    }
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this != &other) {
      Release();
      Steal(other);
    }
    return *this;
  }
  ~SmallVector() { Release(); }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](int64_t i) { return data_[i]; }
  const T& operator[](int64_t i) const { return data_[i]; }
  T& back() { return data_[size_ - 1]; }
  const T& back() const { return data_[size_ - 1]; }
  bool contains(const T& value) const { return std::find(begin(), end(), value) != end(); }

  // Elements [first, last); `from` and `drop_back` are the usual shorthands.
  SmallVector slice(int first, int last) const { return {data_ + first, data_ + last}; }
  SmallVector from(int first) const { return slice(first, size_); }
  SmallVector drop_back(int count = 1) const { return slice(0, std::max(0, size_ - count)); }

  template <class... Args>
  T& emplace_back(Args&&... args) {
    if (size_ == capacity_) [[unlikely]] {
      T value(std::forward<Args>(args)...);  // An argument may live in the old buffer.
      Grow(size_ + 1);
      return *new (data_ + size_++) T(std::move(value));
    }
    T* added = new (data_ + size_) T(std::forward<Args>(args)...);
    ++size_;
    return *added;
  }
  void push_back(const T& value) { emplace_back(value); }
  void push_back(T&& value) { emplace_back(std::move(value)); }
  void pop_back() { data_[--size_].~T(); }
  template <class Range>
  void append(const Range& items) {
    Append(std::begin(items), std::end(items));
  }
  void insert(int index, T value) {
    emplace_back(std::move(value));
    for (int i = size_ - 1; i > index; --i) std::swap(data_[i], data_[i - 1]);
  }
  void erase(int index) {
    for (int i = index + 1; i < size_; ++i) data_[i - 1] = std::move(data_[i]);
    pop_back();
  }
  void resize(int count, const T value = T()) {
    while (size_ > count) pop_back();
    if (count > capacity_) [[unlikely]]
      Grow(count);
    std::uninitialized_fill(end(), data_ + count, value);
    size_ = count;
  }
  void clear() {
    std::destroy(begin(), end());
    size_ = 0;
  }

  friend bool operator==(const SmallVector& a, const SmallVector& b) {
    if (a.size_ != b.size_) return false;
    for (int i = 0; i < a.size_; ++i) {
      if (!(a[i] == b[i])) return false;
    }
    return true;
  }

 private:
  T* inline_data() { return reinterpret_cast<T*>(inline_); }
  bool on_heap() const { return capacity_ > N; }

  // The items must not be its own.
  template <class It>
  void Append(It first, It last) {
    const int size = size_ + static_cast<int>(std::distance(first, last));
    if (size > capacity_) [[unlikely]]
      Grow(size);
    for (T* next = end(); first != last; ++first) new (next++) T(*first);
    size_ = size;
  }
  [[gnu::noinline]] void Grow(int least) {
    const int size = size_, capacity = std::max(capacity_ * 2, least);
    T* grown = std::allocator<T>().allocate(capacity);
    std::uninitialized_move(begin(), end(), grown);
    Release();
    data_ = grown;
    size_ = size;
    capacity_ = capacity;
  }
  void Release() {
    clear();
    if (on_heap()) std::allocator<T>().deallocate(data_, capacity_);
    data_ = inline_data();
    capacity_ = N;
  }
  // Into an empty vector. A small buffer is copied whole, which takes no loop and no call.
  void Copy(const SmallVector& other) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      if (!on_heap() && !other.on_heap()) {
        std::memcpy(inline_, other.inline_,
                    sizeof(inline_) <= 128 ? sizeof(inline_) : other.size_ * sizeof(T));
        size_ = other.size_;
        return;
      }
    }
    append(other);
  }
  void Steal(SmallVector& other) {
    if (other.on_heap()) {
      data_ = std::exchange(other.data_, other.inline_data());
      capacity_ = std::exchange(other.capacity_, N);
      size_ = std::exchange(other.size_, 0);
    } else if constexpr (std::is_trivially_copyable_v<T>) {
      Copy(other);
      other.size_ = 0;
    } else {
      std::uninitialized_move(other.begin(), other.end(), data_);
      size_ = other.size_;
      other.clear();
    }
  }

  T* data_ = inline_data();
  int size_ = 0;
  int capacity_ = N;
  alignas(T) std::byte inline_[N * sizeof(T)];
};

}  // namespace spmd
