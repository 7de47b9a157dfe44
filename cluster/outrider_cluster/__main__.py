from outrider_cluster.cli import main

main()
