// llama.cpp's own quantizer: llama_quantize SOURCE TARGET FILE_TYPE, where the type is a number of llama_ftype.
#include <cstdlib>

#include "llama.h"

int main(int count, char** arguments) {
  if (count != 4) return EXIT_FAILURE;
  llama_backend_init();
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = static_cast<llama_ftype>(std::atoi(arguments[3]));
  return llama_model_quantize(arguments[1], arguments[2], &params) ? EXIT_FAILURE : EXIT_SUCCESS;
}
