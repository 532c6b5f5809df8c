"""The command line, ``airflow delays``: ``definition`` declares it, and ``handlers`` carries it out."""
