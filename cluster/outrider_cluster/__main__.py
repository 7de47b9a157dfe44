from outrider_cluster.cli.app import main

main()
