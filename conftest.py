pytest_plugins = ["diffcheck.suite.plugin", "pytester"]
