from byoc.testing import BackendSuite


class TestOpenCl(BackendSuite):
    target = "opencl"
