// Device memory that two processes both see. A process keeps all that it has exported in one sparse
// file, each byte at its own address. A reader's lock on a range says that it has that range open.
#ifndef UNIPOOL_TESTS_FAKE_DRIVER_SHARED_PAGES_H_
#define UNIPOOL_TESTS_FAKE_DRIVER_SHARED_PAGES_H_

#include <unistd.h>

#include <cstdint>

namespace fake {

struct Whereabouts {
  pid_t process;
  int file;
  uint64_t address;
  uint64_t size;
  int device;

  static Whereabouts in(const void *handle);
};

int own_pages();

// A descriptor with locks of its own, or -1.
int reopen(pid_t process, int file);

// Moves the bytes into the file, and writes their Whereabouts to a handle of 64 bytes.
void share_pages(void *handle, uint64_t address, uint64_t size, int device);

// The mark lasts while any descriptor or mapping of that opening does.
void mark_open(int file, uint64_t address, uint64_t size);
bool is_open_elsewhere(int file, uint64_t address, uint64_t size);
bool is_open_elsewhere(uint64_t address, uint64_t size);

class ForeignPages {
 public:
  ForeignPages(int file, const Whereabouts &where);  // takes the descriptor over
  void close();
  uint64_t address() const;
  bool maps(const Whereabouts &other) const {
    return other.process == where_.process && other.address == where_.address;
  }

 private:
  int file_;
  Whereabouts where_;
  void *mapping_;
};

}  // namespace fake

#endif  // UNIPOOL_TESTS_FAKE_DRIVER_SHARED_PAGES_H_
