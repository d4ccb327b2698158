// What the driver and a module both know.

struct Dim3 { unsigned x, y, z; };

// What cuModuleGetFunction finds.
struct Function {
    const char* name;
    void (*run)(void** arguments);
    int parameter_count;
    const int* parameter_sizes;
    char *shared_start, *shared_end;
};
