"""A byoc backend for any OpenCL device."""
